"""Estimates of what a request takes once it has been read, in the server and in its worker together."""

import math
import os
from collections.abc import Mapping
from itertools import islice

from ovserve.chat.generation import Generation
from ovserve.chat.replies import Delta
from ovserve.common.manifest import Task
from ovserve.common.tensors import DTYPES, TEXT, Signature, Tensor

_SEQUENCE_BYTES = 24 << 10
_PROMPT_TOKEN_BYTES = 48  # the worker's copy; the server's was counted when it was made
_SEQUENCE_TOKEN_BYTES = 40  # its own list of the prompt, and that prompt's keys and positions
_OPTION_BYTES = 120  # for each token that an option names, as every sequence gets its own copy
_DELTA_BYTES, _LOGPROB_BYTES = 600, 800
# An input is framed, read and decoded. An output is also copied out of OpenVINO, and buffered on its way back.
_INPUT_COPIES, _OUTPUT_COPIES = 3, 5
_ELEMENT_BYTES = 120
# The tokenizers library takes this for each byte of text, and more for each of those that its threads are working on.
_ENCODED_BYTES, _ALIGNED_BYTES = 110, 340
_MOST_TEXTS = 10_000  # an encoder refuses more before it reads any
_VECTOR_COPIES = 16  # as Python's floats, and then as text


def of_generation(generation: Generation) -> int:
    options = generation.options
    named = len(options.logit_bias) + len(options.stop_token_ids)
    return (
        generation.sequences * (_SEQUENCE_BYTES + named * _OPTION_BYTES)
        + generation.prompt_tokens * (_PROMPT_TOKEN_BYTES + options.n * _SEQUENCE_TOKEN_BYTES)
        + generation.prompt_logprob_entries * _LOGPROB_BYTES
    )


def of_delta(delta: Delta) -> int:
    return _DELTA_BYTES + sum(1 + len(logprob.alternatives) for logprob in delta.logprobs) * _LOGPROB_BYTES


def of_call(task: Task, signature: Signature, inputs: Mapping[str, Tensor]) -> tuple[int, int]:
    """While it runs, and of that, what stays until its reply has been sent."""
    size = sum(len(tensor.data) for tensor in inputs.values())
    texts = [tensor for tensor in inputs.values() if tensor.datatype == TEXT]
    running = size * _INPUT_COPIES + sum(math.prod(tensor.shape) for tensor in texts) * _ELEMENT_BYTES
    batch = max((tensor.shape[0] for tensor in inputs.values() if tensor.shape), default=1)
    outputs = sum(_output_bytes(port.datatype, port.shape, batch, size) for port in signature.outputs)
    if task == "tensors":
        return running + outputs * _OUTPUT_COPIES, outputs
    longest = max((len(item) for tensor in texts for item in islice(tensor.items(), _MOST_TEXTS)), default=0)
    running += size * _ENCODED_BYTES + min(size, longest * (os.cpu_count() or 1)) * _ALIGNED_BYTES
    if query := inputs.get("query"):  # each document's row has a copy of its tokens, and of their types
        running += len(query.data) * batch * 8
    return running + outputs * _VECTOR_COPIES, outputs * _VECTOR_COPIES


def _output_bytes(datatype: str, shape: tuple[int, ...], batch: int, input_bytes: int) -> int:
    """Where more than the batch is free, it is taken to be as large as the inputs."""
    if datatype == TEXT or -1 in shape[1:]:
        return input_bytes
    return math.prod(batch if size == -1 else size for size in shape) * DTYPES[datatype].itemsize
