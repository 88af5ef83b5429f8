import threading

from ovserve.converters.prefetch import Prefetcher, Span

MIB = 1 << 20


class Reply(bytearray):
    """Counts the bytes that are alive."""

    alive = peak = 0
    lock = threading.RLock()

    def __init__(self, offset, length):
        super().__init__(length)
        self[::MIB] = bytes(place % 251 for place in range(offset // MIB, (offset + length) // MIB))
        with self.lock:
            Reply.alive += length
            Reply.peak = max(Reply.peak, Reply.alive)

    def __del__(self):
        with self.lock:
            Reply.alive -= len(self)


def test_a_layer_of_experts_is_joined_and_read_ahead_in_bounded_memory():
    """As 35B-A3B has them: each expert's gate and up rows in one tensor, and its down rows in another."""
    spans = [
        Span("shard", start * MIB, 2 * MIB)
        for expert in range(128)
        for start in (4 * expert, 4 * expert + 2, 1000 + 2 * expert)
    ]
    router, requests, together = Span("shard", 2000 * MIB, MIB), [], threading.Barrier(4)

    def read(_file, offset, length):
        requests.append(length)
        if len(requests) <= together.parties:
            together.wait(60)
        return Reply(offset, length)

    ahead = Prefetcher(read, [[*spans, router]])
    for span in [router, *spans]:  # out of turn, as calibration reads it
        assert ahead.take(span)[0] == span.offset // MIB % 251
    assert ahead.take(router) is None
    ahead.close()
    assert (sum(requests), len(requests) < len(spans) / 5, Reply.peak < 200 * MIB) == (769 * MIB, True, True)
