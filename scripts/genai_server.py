"""Just enough of OpenAI's streamed chat API around openvino-genai's continuous batching for `ovserve bench`.

openvino-genai is the engine inside OVMS. Run this with the Python that has it installed:

    python genai_server.py EXPORT_FOLDER PORT
"""

import asyncio
import itertools
import json
import queue
import sys
import threading

from aiohttp import web

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino_genai as genai  # noqa: E402


class Server:
    def __init__(self, folder: str) -> None:
        # OVMS's own settings, less the prefix cache, which unique prompts would only pay for.
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.max_num_seqs, scheduler.dynamic_split_fuse = 256, 256, True
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._tokenizer = self._pipeline.get_tokenizer()
        self._arrivals: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        running: list[tuple] = []
        ids = itertools.count()
        while True:
            while not (running and self._arrivals.empty()):
                prompt, config, deliver = self._arrivals.get()
                running.append((self._pipeline.add_request(next(ids), prompt, config), deliver))
            self._pipeline.step()
            for handle, deliver in list(running):
                while handle.can_read():
                    for output in handle.read().values():
                        deliver(output.generated_ids)
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    running.remove((handle, deliver))
                    deliver(None)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        config = genai.GenerationConfig(do_sample=True, max_new_tokens=body["max_tokens"], apply_chat_template=False)
        for name in ("temperature", "top_p", "top_k", "presence_penalty", "ignore_eos"):
            setattr(config, name, body[name])
        prompt = self._tokenizer.apply_chat_template(body["messages"], True)
        usage = {"prompt_tokens": self._tokenizer.encode(prompt).input_ids.shape[1], "completion_tokens": 0}
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[list[int] | None] = asyncio.Queue()
        self._arrivals.put((prompt, config, lambda tokens: loop.call_soon_threadsafe(outputs.put_nowait, tokens)))

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while (tokens := await outputs.get()) is not None:
            if tokens:
                usage["completion_tokens"] += len(tokens)
                # Ids stand in for text, which spares the peer the cost of detokenizing.
                await response.write(_event({"choices": [{"delta": {"content": str(tokens)}}]}))
        await response.write_eof(_event({"choices": [], "usage": usage}))
        return response

    async def models(self, _request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "model"}]})


def _event(body: dict) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


if __name__ == "__main__":
    server, app = Server(sys.argv[1]), web.Application()
    app.router.add_post("/v1/chat/completions", server.chat)
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/health", server.models)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=None)
