"""Saves a model as a checkpoint."""
