"""Every failure in OpenAI's error shape."""

import logging
import os
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ovserve.errors import ContextLengthError, EngineError, ModelError, RequestError, UnknownModelError

logger = logging.getLogger(__name__)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message, field, code = str(error), None, None
    match error:
        case ContextLengthError():
            status, code = 400, "context_length_exceeded"
        case RequestError():
            status, field = 400, error.field
        case UnknownModelError():
            status, field, code = 404, "model", "model_not_found"
        case web.HTTPException():
            status, message = error.status, error.text or error.reason
        case ModelError():
            logger.error("%s", error)
            # Paths on the server are no business of the client's.
            status, message = 503, message if os.sep not in message else "The model can't be loaded; the log says why."
        case EngineError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "The server failed; its log says why."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


@web.middleware
async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:  # the client has left
        return web.Response(status=499)
    except Exception as error:
        status, body = describe(error)
        return web.json_response(body, status=status)
