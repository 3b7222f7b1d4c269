"""Adapters to other libraries. None imports its library until it is used."""
