"""The HTTP application: every adapter's routes, behind one guard."""

from aiohttp import web
from aiohttp.typedefs import Handler

from ovserve.hosting.host import ModelHost
from ovserve.protocols.access import Access
from ovserve.protocols.anthropic.routes import AnthropicAdapter
from ovserve.protocols.errors import describe
from ovserve.protocols.http import Adapter, json_response
from ovserve.protocols.kserve.rest import KServeRest
from ovserve.protocols.ollama.routes import OllamaAdapter
from ovserve.protocols.openai.routes import OpenAiAdapter
from ovserve.protocols.openapi import OpenApiAdapter
from ovserve.protocols.operations import PROBES, OperationsAdapter
from ovserve.protocols.tokens import TokensAdapter

MAX_BODY_BYTES = 32 << 20


def build_application(host: ModelHost, access: Access) -> web.Application:
    openai = OpenAiAdapter(host)
    adapters: list[Adapter] = [OperationsAdapter(host), KServeRest(host, access), openai, TokensAdapter(host)]
    adapters += AnthropicAdapter(host), OllamaAdapter(host, access)
    adapters.append(OpenApiAdapter(adapters, PROBES))
    owners = {route.handler: adapter for adapter in adapters for route in adapter.routes()}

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
            if failure.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            return response

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
    app.add_routes(route for adapter in adapters for route in adapter.routes())
    app.on_response_prepare.append(_allow_origin)
    return app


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
