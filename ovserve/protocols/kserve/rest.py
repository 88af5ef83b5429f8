"""KServe v2 over REST."""

from collections.abc import AsyncGenerator

from aiohttp import web

from ovserve.common.request import SamplingParams, parse
from ovserve.hosting.host import ModelHost
from ovserve.hosting.request_budget import current_account
from ovserve.protocols.access import Access
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Json, event, json_response, read_as, read_body, stream_response, without_blocking
from ovserve.protocols.kserve import text
from ovserve.protocols.kserve.rest_tensors import HEADER_LENGTH, Body, RestRequest
from ovserve.protocols.kserve.service import KServe, reference
from ovserve.protocols.openapi import described
from ovserve.repository.layouts import Version

MAX_TENSOR_BYTES = 256 << 20


class KServeRest:
    def __init__(self, host: ModelHost, access: Access) -> None:
        self._host, self._access, self._service = host, access, KServe(host)

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.post("/v2/repository/index", self._index),
            web.post("/v2/repository/models/{name:.+}/load", self._load),
            web.post("/v2/repository/models/{name:.+}/unload", self._unload),
        ]
        # A name's slash may come as it is, or as %2F.
        models = ["/v2/models/{name:.+}/versions/{version}", "/v2/models/{name:.+}"]
        for route, action, handler in (
            (web.post, "/infer", self._infer),
            (web.post, "/generate", self._generate),
            (web.post, "/generate_stream", self._generate_stream),
            (web.get, "/ready", self._model_ready),
            (web.get, "/config", self._model_config),
            (web.get, "", self._model_metadata),
        ):
            routes += [route(model + action, handler) for model in models]
        return routes

    def error_body(self, failure: Failure) -> Json:
        return {"error": failure.message}

    @described("Describe the server")
    async def _server_metadata(self, _request: web.Request) -> web.Response:
        return json_response(self._service.server_metadata())

    @described("Say that the server is running")
    async def _live(self, _request: web.Request) -> web.Response:
        return json_response({"live": True})

    @described("Say whether the server is ready")
    async def _ready(self, _request: web.Request) -> web.Response:
        return json_response({"ready": self._host.ready}, 200 if self._host.ready else 503)

    @described("Say whether a model is ready")
    async def _model_ready(self, request: web.Request) -> web.Response:
        ready = await self._service.model_ready(_reference(request))
        return json_response({"name": request.match_info["name"], "ready": ready}, 200 if ready else 503)

    @described("Give a model's inputs and outputs")
    async def _model_metadata(self, request: web.Request) -> web.Response:
        return json_response(await self._service.model_metadata(_reference(request)))

    @described("Give a model's configuration")
    async def _model_config(self, request: web.Request) -> web.Response:
        return json_response(await self._service.model_config(_reference(request)))

    @described("List every version")
    async def _index(self, request: web.Request) -> web.Response:
        body = await read_as(request, dict, default=b"{}")
        return json_response(await self._service.index(only_ready=bool(body.get("ready"))))

    @described("Load a model")
    async def _load(self, request: web.Request) -> web.Response:
        self._access.check_operator(request.remote, request.headers)
        parameters = await read_as(request, lambda body: parse(body.get("parameters") or {}, Json), default=b"{}")
        await self._service.load(request.match_info["name"], parameters)
        return json_response({})

    @described("Unload a model")
    async def _unload(self, request: web.Request) -> web.Response:
        self._access.check_operator(request.remote, request.headers)
        await self._service.unload(request.match_info["name"])
        return json_response({})

    @described("Run a model on tensors", Body)
    async def _infer(self, request: web.Request) -> web.Response:
        parsed = await _read_request(request)
        response = await self._service.infer(parsed.inference)
        size = sum(len(tensor.data) for tensor in response.outputs.values())
        body, length = await without_blocking(size, lambda: parsed.write(response))
        if length is None:
            return web.Response(body=body, content_type="application/json")
        return web.Response(body=body, headers={HEADER_LENGTH: str(length)})

    @described("Continue a text or a chat", SamplingParams, text.Fields)
    async def _generate(self, request: web.Request) -> web.Response:
        body, asked = await read_as(request, lambda body: (body, text.read(body)))
        async with self._host.generate(_reference(request), asked.prepare) as run:
            completion = await run.completion()
        return json_response(_generated(body, run.version, asked.whole(completion)))

    @described("Continue a text or a chat, as a stream", SamplingParams, text.Fields)
    async def _generate_stream(self, request: web.Request) -> web.StreamResponse:
        body, asked = await read_as(request, lambda body: (body, text.read(body)))

        async def events() -> AsyncGenerator[bytes]:
            async with self._host.generate(_reference(request), asked.prepare) as run:
                yield b""
                async for part in asked.parts(run.deltas):
                    yield event(_generated(body, run.version, part))

        return await stream_response(request, events(), lambda failure: event(self.error_body(failure)))


async def _read_request(request: web.Request) -> RestRequest:
    data, length = await read_body(request, MAX_TENSOR_BYTES), request.headers.get(HEADER_LENGTH)
    parsed = await without_blocking(len(data), lambda: RestRequest.read(_reference(request), data, length))
    current_account().refund(len(data))
    return parsed


def _reference(request: web.Request) -> str:
    return reference(request.match_info["name"], request.match_info.get("version"))


def _generated(body: Json, version: Version, fields: Json) -> Json:
    header = {"model_name": version.name, "model_version": str(version.number)}
    single = {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
    return header | ({"id": body["id"]} if "id" in body else {}) | single
