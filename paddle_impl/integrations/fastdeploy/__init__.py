"""Configs and methods with FastDeploy's interface. They know its layers by their attributes."""
