"""Which rank holds what, and how its share is cut out and loaded."""
