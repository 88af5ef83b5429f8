"""The bounds that a server keeps its models within."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    memory_limit: int | None = None  # bytes of RAM for all the workers together
    max_queue: int = 512  # sequences that may wait for one model
    poll_seconds: float = 1  # 0 is never
    idle_seconds: float | None = None  # 0 is never; by default only what was loaded on demand unloads
    hang_seconds: float = 120
    drain_seconds: float = 30
    reader_seconds: float = 30  # how far a client may fall behind its stream
    room_seconds: float = 60  # how long a load waits for busy models to leave it memory
