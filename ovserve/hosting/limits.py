"""The bounds that a server keeps its models within."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    memory_limit: int | None = None  # bytes of RAM for the server and its workers together
    max_queue: int = 512  # sequences that may wait for one model
    poll_seconds: float = 1  # 0 is never
    idle_seconds: float | None = None  # 0 is never; by default only what was loaded on demand unloads
    hang_seconds: float = 120
    drain_seconds: float = 30
    reader_seconds: float = 30  # how far a client may fall behind its stream, or pause in a body
    budget_seconds: float = 20  # how long a request waits for memory
    header_seconds: float = 20  # for a handshake, and from then or a request's first byte to the end of its headers
    keep_alive_seconds: float = 620  # longer than the proxies of the large clouds keep a connection
    room_seconds: float = 60  # how long a load waits for busy models to leave it memory
