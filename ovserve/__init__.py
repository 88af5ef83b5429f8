"""Pull Hugging Face models, convert them to INT4 OpenVINO IR, and serve many clients at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovserve.chat.replies import Completion, Delta, ToolCall
    from ovserve.encoder import Encoder
    from ovserve.errors import ContextLengthError, EngineError, ModelError, RequestError
    from ovserve.llm import LLM, AsyncLLM
    from ovserve.repository.repository import Repository

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "ContextLengthError",
    "Delta",
    "Encoder",
    "EngineError",
    "ModelError",
    "Repository",
    "RequestError",
    "ToolCall",
]
_MODULES = ("errors", "chat.replies", "repository.repository", "encoder", "llm")


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command line starts without OpenVINO and Numba."""
    if name in __all__:
        for module in _MODULES:
            if found := getattr(import_module(f"ovserve.{module}"), name, None):
                return found
    raise AttributeError(f"module 'ovserve' has no attribute '{name}'")
