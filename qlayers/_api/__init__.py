"""The public functions, which each entry point binds to its framework."""
