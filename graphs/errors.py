"""The error for anything wrong with a model, and sizes as its messages give them."""


class ModelError(Exception):
    """A model can't be found, converted or loaded. The message is one sentence for the user."""


class DamagedError(ModelError):
    """A model's files are at fault, so it is no use to try again before they change."""


def reason_for(error: BaseException) -> str:
    """OpenVINO's errors begin with a line for each C++ file that they passed through."""
    return str(error).strip().rpartition("\n")[2].strip().rstrip(".")[:200]


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
