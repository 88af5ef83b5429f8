"""KServe v2 over gRPC. grpcio cancels a call at its deadline or its client's wish, and that reaches the engine."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any
from urllib.parse import unquote

import grpc

from ovserve.errors import UnknownModelError
from ovserve.hosting.host import ModelHost
from ovserve.protocols.access import Access
from ovserve.protocols.errors import describe
from ovserve.protocols.http import Json
from ovserve.protocols.kserve import schema
from ovserve.protocols.kserve.grpc_tensors import read_inference, read_parameters, write_answer
from ovserve.protocols.kserve.service import KServe, reference

_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT,
    401: _Code.UNAUTHENTICATED,
    403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND,
    429: _Code.RESOURCE_EXHAUSTED,
    503: _Code.UNAVAILABLE,
}
# A stream's further requests stay unread, so its client feels the pressure.
_REQUESTS_IN_A_STREAM = 256
_StreamResponse = schema.message_type(f"{schema.STREAM}Response")


class KServeGrpc:
    """Each unary call gives the fields of its response."""

    def __init__(self, host: ModelHost, access: Access) -> None:
        self._host, self._access, self._service = host, access, KServe(host)

    def handler(self) -> grpc.GenericRpcHandler:
        handlers = {call: _unary(call, getattr(self, call)) for call in schema.CALLS}
        handlers[schema.STREAM] = grpc.stream_stream_rpc_method_handler(
            self.ModelStreamInfer,
            schema.message_type("ModelInferRequest").FromString,
            _StreamResponse.SerializeToString,
        )
        return grpc.method_handlers_generic_handler(schema.SERVICE, handlers)

    async def ServerLive(self, _request: Any, _context: Any) -> Json:
        return {"live": True}

    async def ServerReady(self, _request: Any, _context: Any) -> Json:
        return {"ready": self._host.ready}

    async def ServerMetadata(self, _request: Any, _context: Any) -> Json:
        return self._service.server_metadata()

    async def ModelReady(self, request: Any, _context: Any) -> Json:
        try:
            return {"ready": await self._service.model_ready(reference(request.name, request.version))}
        except UnknownModelError:
            return {"ready": False}

    async def ModelMetadata(self, request: Any, _context: Any) -> Json:
        return await self._service.model_metadata(reference(request.name, request.version))

    async def ModelConfig(self, request: Any, _context: Any) -> Json:
        return {"config": await self._service.model_config(reference(request.name, request.version))}

    async def ModelInfer(self, request: Any, _context: Any) -> Json:
        return write_answer(request.id, await self._service.infer(read_inference(request)))

    async def RepositoryIndex(self, request: Any, _context: Any) -> Json:
        return {"models": await self._service.index(only_ready=request.ready)}

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Json:
        self._access.check_operator(_peer_address(context))
        await self._service.load(request.model_name, read_parameters(request.parameters))
        return {}

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Json:
        self._access.check_operator(_peer_address(context))
        await self._service.unload(request.model_name)
        return {}

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Its requests run side by side, and one's failure is a message that leaves the stream open."""
        writing, room, stream = asyncio.Lock(), asyncio.Semaphore(_REQUESTS_IN_A_STREAM), asyncio.current_task()

        async def write(response: Json, *, final: bool, error: str = "") -> None:
            response["parameters"] = {"triton_final_response": {"bool_param": final}}
            async with writing:
                await context.write(_StreamResponse(error_message=error, infer_response=response))

        async def run(request: Any) -> None:
            try:
                async with aclosing(self._service.answers(read_inference(request), may_stream=True)) as answers:
                    async for answer in answers:
                        await write(write_answer(request.id, answer), final=answer.final)
            except (asyncio.CancelledError, grpc.aio.BaseError, asyncio.InvalidStateError):
                if stream:  # the client has left, or has stopped reading
                    stream.cancel()
            except Exception as error:
                await write({"id": request.id}, final=True, error=describe(error).message)
            finally:
                room.release()

        async with asyncio.TaskGroup() as running:
            async for request in requests:
                await room.acquire()
                running.create_task(run(request))


async def abort(context: Any, error: Exception) -> None:
    failure = describe(error)
    await context.abort(_CODES.get(failure.status, _Code.INTERNAL), failure.message)


def _unary(call: str, method: Callable[[Any, Any], Awaitable[Json]]) -> grpc.RpcMethodHandler:
    request_type, response_type = (schema.message_type(call + side) for side in ("Request", "Response"))

    async def handle(request: Any, context: Any) -> Any:
        try:
            return response_type(**await method(request, context))
        except Exception as error:
            return await abort(context, error)

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, response_type.SerializeToString)


def _peer_address(context: Any) -> str:
    """From `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
