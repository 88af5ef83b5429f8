"""The error for anything wrong with a model, and sizes as its messages give them."""


class ModelError(Exception):
    """A model can't be found, converted or loaded. The message is one sentence for the user."""


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
