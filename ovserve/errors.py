"""The errors that callers see. Each message is written for the user."""


class ModelError(Exception):
    """A model can't be found, converted or loaded. The message is one sentence for the user."""


class DamagedError(ModelError):
    """A model's files are at fault, so it is no use to try again before they change."""


class UnknownModelError(ModelError):
    """No stored model has this name or version."""


class UnavailableError(ModelError):
    """Nothing is wrong with the model's files, and it may be back soon."""

    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class OverloadedError(UnavailableError):
    """The model's queue is full."""


class RequestError(ValueError):
    """The request is at fault, and no other is affected."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    def __init__(self, prompt_tokens: int, context_length: int, *, at_least: bool = False) -> None:
        # Agents shorten their history on these words: some know Anthropic's and read its numbers, and some OpenAI's.
        super().__init__(
            f"The prompt is too long: {'at least ' * at_least}{prompt_tokens} tokens > {context_length - 1} maximum. "
            f"This model's maximum context length is {context_length} tokens, reply included."
        )
        self.prompt_tokens, self.context_length = prompt_tokens, context_length


class EngineError(RuntimeError):
    """A valid request couldn't be finished."""


def reason_for(error: BaseException) -> str:
    """OpenVINO's errors begin with a line for each C++ file that they passed through."""
    return str(error).strip().rpartition("\n")[2].strip().rstrip(".")[:200]


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def last_words(errors: bytes, status: int) -> str:
    """Why a Python process failed."""
    return errors.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".") or f"exit status {status}"
