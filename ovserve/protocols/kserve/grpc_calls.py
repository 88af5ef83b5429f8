"""KServe v2 over gRPC. grpcio cancels a call at its deadline or its client's wish, and that reaches the engine."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from ovserve.errors import OverloadedError, UnknownModelError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.request_budget import current_account
from ovserve.protocols.access import Access
from ovserve.protocols.errors import describe
from ovserve.protocols.grpc_connections import read_peer
from ovserve.protocols.http import Json, without_blocking
from ovserve.protocols.kserve import schema
from ovserve.protocols.kserve.grpc_intake import Intake, parse_message
from ovserve.protocols.kserve.grpc_tensors import read_inference, read_parameters, write_response
from ovserve.protocols.kserve.service import InferenceRequest, KServe, reference

_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT,
    401: _Code.UNAUTHENTICATED,
    403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND,
    408: _Code.DEADLINE_EXCEEDED,
    413: _Code.RESOURCE_EXHAUSTED,
    429: _Code.RESOURCE_EXHAUSTED,
    503: _Code.UNAVAILABLE,
}
# A stream's further requests stay unread, which puts backpressure on its client.
_REQUESTS_IN_A_STREAM = 256
_SLOWEST_BYTES_A_SECOND = 1 << 20
_InferRequest = schema.message_type("ModelInferRequest")
_StreamResponse = schema.message_type(f"{schema.STREAM}Response")


class KServeGrpc:
    """Each unary call gives the fields of its response."""

    def __init__(self, host: ModelHost, access: Access, intake: Intake) -> None:
        self._host, self._access, self._service = host, access, KServe(host)
        self._intake = intake

    def handler(self) -> grpc.GenericRpcHandler:
        handlers = {call: self._unary(call, getattr(self, call)) for call in schema.CALLS}
        handlers[schema.STREAM] = grpc.stream_stream_rpc_method_handler(
            self.ModelStreamInfer, None, _StreamResponse.SerializeToString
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
        response = await self._service.infer(await _read(request))
        # It is copied into a message, out of that, and into gRPC's buffers.
        await current_account().reserve(3 * sum(len(tensor.data) for tensor in response.outputs.values()))
        return write_response(request.id, response)

    async def RepositoryIndex(self, request: Any, _context: Any) -> Json:
        return {"models": await self._service.index(only_ready=request.ready)}

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Json:
        self._access.check_operator(read_peer(context.peer())[0], dict(context.invocation_metadata()))
        await self._service.load(request.model_name, read_parameters(request.parameters))
        return {}

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Json:
        self._access.check_operator(read_peer(context.peer())[0], dict(context.invocation_metadata()))
        await self._service.unload(request.model_name)
        return {}

    async def ModelStreamInfer(self, _requests: Any, context: Any) -> None:
        """Its requests run side by side, and one's failure is a message that leaves the stream open."""
        writing, room, stream = asyncio.Lock(), asyncio.Semaphore(_REQUESTS_IN_A_STREAM), asyncio.current_task()

        async def write(response: Json, *, final: bool, error: str = "") -> None:
            response["parameters"] = {"triton_final_response": {"bool_param": final}}
            async with writing:
                await self._write(context, _StreamResponse(error_message=error, infer_response=response))

        async def run(data: list[Any], counted: asyncio.Event) -> None:
            request = _InferRequest()
            try:
                with self._host.request_budget.separate_account():
                    try:
                        request = await parse_message(_InferRequest, data.pop())
                    finally:
                        counted.set()
                    async with aclosing(self._service.responses(await _read(request), may_stream=True)) as responses:
                        async for response in responses:
                            await write(write_response(request.id, response), final=response.final)
            except (asyncio.CancelledError, grpc.aio.BaseError, asyncio.InvalidStateError):
                if stream:  # the client has left, or has stopped reading
                    stream.cancel()
            except Exception as error:
                await write({"id": request.id}, final=True, error=describe(error).message)
            finally:
                room.release()

        try:
            async with asyncio.TaskGroup() as running:
                while await room.acquire() and (data := [await self._intake.receive(context)]) != [None]:
                    running.create_task(run(data, counted := asyncio.Event()))
                    await counted.wait()
        except* OverloadedError as errors:
            refusal = errors.exceptions[0]
        else:
            return
        await abort(context, refusal)

    async def _write(self, context: Any, message: Any) -> None:
        """A large message counts until its client has read it, so that can't take for ever."""
        if (size := current_account().used) < _SLOWEST_BYTES_A_SECOND:
            return await context.write(message)
        writing = asyncio.ensure_future(context.write(message))  # never cancelled, as a read isn't
        writing.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([writing], timeout=self._host.limits.reader_seconds + size / _SLOWEST_BYTES_A_SECOND)
        if not writing.done():
            raise asyncio.CancelledError
        return writing.result()

    def _unary(self, call: str, method: Callable[[Any, Any], Awaitable[Json]]) -> grpc.RpcMethodHandler:
        """On the wire it is the same as a stream of one message, and this way gRPC doesn't read it unasked."""
        request_type, response_type = (schema.message_type(call + side) for side in ("Request", "Response"))

        async def handle(_requests: Any, context: Any) -> None:
            with self._host.request_budget.separate_account() as account:
                try:
                    request = await parse_message(request_type, await self._intake.receive(context))
                    response = response_type(**await method(request, context))
                except grpc.aio.BaseError:
                    raise
                except Exception as error:
                    # gRPC keeps the error in a cycle, and its frames would keep the message.
                    request = None
                    traceback.clear_frames(error.__traceback__)
                    return await abort(context, error)
                del request
                account.settle()
                return await self._write(context, response)

        return grpc.stream_stream_rpc_method_handler(handle, None, response_type.SerializeToString)


async def abort(context: Any, error: Exception) -> None:
    failure = describe(error)
    await context.abort(_CODES.get(failure.status, _Code.INTERNAL), failure.message)


async def _read(request: Any) -> InferenceRequest:
    return await without_blocking(current_account().used // 8, lambda: read_inference(request))
