"""The error for anything wrong with a model."""


class ModelError(Exception):
    """A model can't be found, converted or loaded. The message is one sentence for the user."""
