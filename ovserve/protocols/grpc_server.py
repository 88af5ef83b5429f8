"""The gRPC server: KServe, standard health and reflection, behind the API key."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

# Workers are started with exec, so gRPC need not stop its threads for each; and its own log repeats our errors.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ovserve.errors import ModelError, OverloadedError, RequestError
from ovserve.hosting.host import ModelHost
from ovserve.protocols.access import Access, UnauthenticatedError
from ovserve.protocols.grpc_connections import GrpcConnections
from ovserve.protocols.kserve import schema
from ovserve.protocols.kserve.grpc_calls import KServeGrpc, abort
from ovserve.protocols.kserve.grpc_intake import Intake
from ovserve.protocols.kserve.rest import MAX_TENSOR_BYTES

_HEALTH = "grpc.health.v1.Health"
_PROBES = (f"/{_HEALTH}/", f"/{schema.SERVICE}/ServerLive", f"/{schema.SERVICE}/ServerReady")
_WATCH_SECONDS = 0.1
_BRIEF_BYTES = 16 << 10
_LEAST_MESSAGE_BYTES, _CALLS_ON_A_CONNECTION = 4 << 20, 1024
_Health = health_pb2.HealthCheckResponse


def build_server(host: ModelHost, access: Access, connections: GrpcConnections) -> grpc.aio.Server:
    # With port reuse, a second server would silently take half of the calls.
    options = [
        ("grpc.so_reuseport", 0),
        # A message is in memory three times before it can be counted.
        (
            "grpc.max_receive_message_length",
            min(MAX_TENSOR_BYTES, max(_LEAST_MESSAGE_BYTES, host.request_budget.ceiling // 16)),
        ),
        ("grpc.http2.bdp_probe", 0),  # or megabytes of each call would be taken in before it is read
        ("grpc.http.tarpit", 0),  # it would go on taking in a message for up to a second after its refusal
        ("grpc.max_allowed_incoming_connections", connections.cap),
        ("grpc.max_concurrent_streams", _CALLS_ON_A_CONNECTION),
        ("grpc.server_handshake_timeout_ms", int(host.limits.header_seconds * 1000)),
        ("grpc.max_connection_idle_ms", int(host.limits.reader_seconds * 1000)),  # a channel reconnects by itself
        ("grpc.keepalive_time_ms", int(host.limits.keep_alive_seconds * 1000)),
    ]
    calls = max(2 * _CALLS_ON_A_CONNECTION, 16 * connections.cap)
    intake = Intake(host, calls // 2)
    server = grpc.aio.server(
        handlers=[KServeGrpc(host, access, intake).handler()],
        interceptors=[*([_KeyGuard(access)] if access.key else []), _Bounds(intake, connections)],
        options=options,
        maximum_concurrent_rpcs=calls,
    )
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(host), server)
    for module in (health_pb2, reflection_pb2):
        schema.POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([schema.SERVICE, _HEALTH, reflection.SERVICE_NAME], server, schema.POOL)
    return server


def listen(server: grpc.aio.Server, authority: str, access: Access) -> int:
    try:
        if not (access.private_key and access.certificate):
            return server.add_insecure_port(authority)
        pair = access.private_key.read_bytes(), access.certificate.read_bytes()
        return server.add_secure_port(authority, grpc.ssl_server_credentials([pair]))
    except RuntimeError as error:
        raise ModelError(f"gRPC can't listen on {authority}, which may be in use; choose another port.") from error


class _KeyGuard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(_PROBES):
                self._access.check_key(dict(details.invocation_metadata))
        except UnauthenticatedError as error:
            refusal = error

            async def refuse(_requests: Any, context: Any) -> None:
                await abort(context, refusal)

            # As a stream it suits any call, and no message is read.
            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


class _Bounds(grpc.aio.ServerInterceptor):
    """Marks a call's connection as busy. Health and reflection are also given their messages as KServe is."""

    def __init__(self, intake: Intake, connections: GrpcConnections) -> None:
        self._intake, self._connections = intake, connections

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if not (handler := await continuation(details)):
            return None

        async def handle(requests: Any, context: Any) -> None:
            with self._connections.busy(context.peer()):
                if not handler.request_deserializer:  # it reads for itself
                    return await handler.stream_stream(requests, context)
                try:
                    return await self._answer(handler, context)
                except (RequestError, OverloadedError) as error:
                    return await abort(context, error)

        return grpc.stream_stream_rpc_method_handler(handle, None, handler.response_serializer)

    async def _answer(self, handler: Any, context: Any) -> None:
        async def requests() -> AsyncGenerator[Any]:
            while (data := await self._intake.receive(context)) is not None:
                if len(data) > _BRIEF_BYTES:
                    del data
                    raise RequestError(f"This call's message may have {_BRIEF_BYTES >> 10} KiB.")
                try:
                    yield handler.request_deserializer(data)
                except DecodeError as error:
                    raise RequestError("The message is not valid.") from error

        async with aclosing(requests()) as stream:
            if (request := stream if handler.request_streaming else await anext(stream, None)) is None:
                raise RequestError("The call has no message.")
            if not handler.response_streaming:
                return await context.write(await handler.unary_unary(request, context))
            async for response in (handler.stream_stream or handler.unary_stream)(request, context):
                await context.write(response)
        return None


class _HealthService(health_pb2_grpc.HealthServicer):
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    async def Check(self, request: Any, context: Any) -> Any:
        if (status := self._status(request.service)) == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return _Health(status=status)

    async def Watch(self, request: Any, _context: Any) -> AsyncIterator[Any]:
        told = None
        while True:
            if (status := self._status(request.service)) != told:
                yield _Health(status=(told := status))
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, service: str) -> int:
        if service not in ("", schema.SERVICE):
            return _Health.SERVICE_UNKNOWN
        return _Health.SERVING if self._host.ready else _Health.NOT_SERVING
