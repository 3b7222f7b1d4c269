"""Schemes, configs and the table of platforms."""
