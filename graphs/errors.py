"""The error for anything wrong with a model, and sizes as its messages give them."""


class ModelError(Exception):
    """A model can't be found, converted or loaded. The message is one sentence for the user."""


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
