"""The engine of the `framework` method, in the framework's own ops."""
