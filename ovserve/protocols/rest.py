"""The HTTP application: every adapter's routes, behind the same middlewares."""

from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from ovserve.hosting.host import ModelHost
from ovserve.hosting.request_budget import Account
from ovserve.protocols.access import Access
from ovserve.protocols.anthropic.routes import AnthropicAdapter
from ovserve.protocols.connections import connection_of
from ovserve.protocols.errors import describe
from ovserve.protocols.http import Adapter, json_response
from ovserve.protocols.kserve.rest import KServeRest
from ovserve.protocols.llama_cpp import LlamaCppAdapter
from ovserve.protocols.ollama.routes import OllamaAdapter
from ovserve.protocols.openai.routes import OpenAiAdapter
from ovserve.protocols.openapi import OpenApiAdapter
from ovserve.protocols.operations import PROBES, OperationsAdapter
from ovserve.protocols.tokens import TokensAdapter

_PIECE_BYTES = 256 << 10


def build_application(host: ModelHost, access: Access) -> web.Application:
    openai = OpenAiAdapter(host)
    adapters: list[Adapter] = [OperationsAdapter(host), KServeRest(host, access), openai, TokensAdapter(host)]
    adapters += AnthropicAdapter(host), OllamaAdapter(host, access), LlamaCppAdapter(host)
    adapters.append(OpenApiAdapter(adapters, PROBES))
    owners = {route.handler: adapter for adapter in adapters for route in adapter.routes()}

    @web.middleware
    async def bounded(request: web.Request, handler: Handler) -> web.StreamResponse:
        with connection_of(request).serving(request), host.request_budget.separate_account() as account:
            response = await handler(request)
            if request.method == "HEAD":
                return response
            if (
                isinstance(response, web.Response)
                and response.content_length
                and response.content_length > _PIECE_BYTES
            ):
                return await _send_in_pieces(request, response, account)
            return response

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.check_host(request.host)
            if "Origin" in request.headers:
                access.check_origin(request.headers["Origin"])
                request["origin"] = request.headers["Origin"]
                if request.method == "OPTIONS":
                    return _preflight(request)
            if request.path not in PROBES:
                access.check_key(request.headers)
                connection_of(request).check_room()
            if request.headers.get("Content-Encoding", "identity") != "identity":
                raise web.HTTPUnsupportedMediaType(text="Compressed bodies are not supported.")
            return await handler(request)
        except ConnectionError:  # the client has left
            return web.Response(status=499)
        except Exception as error:
            failure = describe(error)
            response = json_response(owners.get(request.match_info.handler, openai).error_body(failure), failure.status)
            if failure.retry_seconds:
                response.headers["Retry-After"] = str(failure.retry_seconds)
            if failure.status == 408 or connection_of(request).crowded:
                response.force_close()
            if failure.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            return response

    app = web.Application(middlewares=[bounded, guard])
    app.add_routes(route for adapter in adapters for route in adapter.routes())
    app.on_response_prepare.append(_allow_origin)
    return app


async def _send_in_pieces(request: web.Request, whole: web.Response, account: Account) -> web.StreamResponse:
    """A large reply counts until its client has read it, and isn't copied into the socket's buffer."""
    assert isinstance(whole.body, bytes | bytearray)
    body, response = memoryview(whole.body), web.StreamResponse(status=whole.status, headers=whole.headers)
    response.content_length = len(body)
    account.refund(account.used)
    account.overdraw(len(body))
    account.settle()
    with suppress(ConnectionError):
        await response.prepare(request)
        for start in range(0, len(body), _PIECE_BYTES):
            await response.write(body[start : start + _PIECE_BYTES])
    return response


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


async def _allow_origin(request: web.Request, response: web.StreamResponse) -> None:
    if "origin" in request:
        response.headers.update({"Access-Control-Allow-Origin": request["origin"], "Vary": "Origin"})
