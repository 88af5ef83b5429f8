"""What a client is told of a failure, before a protocol gives it a shape."""

import logging
import math
import re
from dataclasses import dataclass

from aiohttp import web

from ovserve.errors import (
    ContextLengthError,
    EngineError,
    ModelError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from ovserve.protocols.access import ForbiddenError, UnauthenticatedError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    status: int  # HTTP's
    message: str
    field: str | None = None
    code: str | None = None
    retry_seconds: int | None = None


def describe(error: Exception) -> Failure:
    message = str(error)
    match error:
        case ContextLengthError():
            return Failure(400, message, code="context_length_exceeded")
        case RequestError():
            return Failure(400, message, error.field)
        case UnauthenticatedError():
            return Failure(401, message, code="invalid_api_key")
        case ForbiddenError():
            return Failure(403, message)
        case UnknownModelError():
            return Failure(404, message, "model", "model_not_found")
        case web.HTTPException():
            return Failure(error.status, error.text or error.reason)
        case UnavailableError():
            status = 429 if isinstance(error, OverloadedError) else 503
            return Failure(status, message, retry_seconds=math.ceil(error.retry_seconds))
        case ModelError():
            # Paths on the server are no business of the client's.
            return Failure(
                503, "The model can't be loaded; the log says why." if re.search(r"[/\\]", message) else message
            )
        case EngineError():
            return Failure(500, message)
    logger.error("A request failed", exc_info=error)
    return Failure(500, "The server failed; its log says why.")
