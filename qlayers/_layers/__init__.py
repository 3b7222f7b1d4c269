"""The logic of the layers, as mixins for each framework's module class."""
