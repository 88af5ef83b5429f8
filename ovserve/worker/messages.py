"""What a server and its worker tell each other over a pair of pipes: MessagePack, each message after its length."""

from pathlib import Path

import msgspec
from msgspec import Struct

from ovserve.backends.backend import Needs
from ovserve.common.config import ModelConfig
from ovserve.common.events import Prompt, Sampled
from ovserve.common.manifest import Task
from ovserve.common.request import SamplingParams
from ovserve.common.status import Status
from ovserve.common.tensors import Signature, Tensor
from ovserve.repository.layouts import Version

HEADER_BYTES = 8


class _Message(Struct, tag=True):
    pass


class Started(_Message):
    """The worker's first words. On Windows the process that the server starts may be a venv's launcher."""

    pid: int


class Open(_Message):
    """Answered by `Opened` or `Refused`."""

    version: Version
    config: ModelConfig
    ram: int  # the most that it could be given
    log_level: int
    log_file: str | None


class Opened(_Message):
    task: Task
    text_folder: Path | None
    needs: Needs


class Load(_Message):
    """Answered by `Loaded` or `Refused`."""

    ram: int
    on_gpu: int


class Loaded(_Message):
    needs: Needs
    context_length: int = 0
    lacks: frozenset[str] = frozenset()
    signature: Signature | None = None


class Refused(_Message):
    message: str
    damaged: bool = False


class Pixels(_Message):
    """Of one of the images of the next `Submit`, so that no message holds them all."""

    data: bytes


class Submit(_Message):
    """Answered by each `Token`, or `Failed`."""

    id: int
    prompt: Prompt | None  # none for the same as the last, unless an `Abort` has come since
    options: SamplingParams
    index: int


class Call(_Message):
    """Answered by `Result` or `Failed`."""

    id: int
    inputs: dict[str, Tensor]


class Abort(_Message):
    id: int


class Token(_Message):
    id: int
    sampled: Sampled


class Result(_Message):
    id: int
    outputs: dict[str, Tensor]


class Failed(_Message):
    id: int
    message: str
    bad_request: bool = False
    field: str | None = None


class Heartbeat(_Message):
    status: Status


ToWorker = Open | Load | Pixels | Submit | Call | Abort
ToServer = Started | Opened | Loaded | Refused | Token | Result | Failed | Heartbeat
Message = ToWorker | ToServer
_ENCODER = msgspec.msgpack.Encoder(enc_hook=str)
_DECODER = msgspec.msgpack.Decoder[Message](Message, dec_hook=lambda kind, text: kind(text))


def encode(message: Struct) -> bytearray:
    frame = bytearray()
    _ENCODER.encode_into(message, frame, HEADER_BYTES)
    frame[:HEADER_BYTES] = (len(frame) - HEADER_BYTES).to_bytes(HEADER_BYTES)
    return frame


def decode(body: bytes) -> Message:

    return _DECODER.decode(body)
