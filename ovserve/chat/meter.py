"""Counts the time and memory that one rendering of a template takes.

A value's weight is its size with everything in it written out, so `[x, x]` weighs twice `x`. While every weight is
bounded, so is the work of any one comparison, hash or conversion to text, none of which can be interrupted.
"""

import sys
import time
from collections.abc import ItemsView, KeysView, ValuesView
from types import MethodType
from typing import Any

import jinja2

from ovserve.common.allowance import is_abandoned, refund, spend
from ovserve.errors import format_size

MOST_BITS = 1 << 14
ITEM_BYTES = 64
# A rendering has this much, and more in proportion to the chat. Only one that passes the first figure weighs the chat.
_FREE_BYTES, _LEAST_BYTES, _TIMES_THE_CHAT = 128 << 10, 16 << 20, 16
_LEAST_SECONDS, _BYTES_A_SECOND, _MOST_SECONDS = 2, 250_000, 30
_CHECK_SECONDS = 0.05
_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)
_TEXTS = (str, bytes)
_PLAIN = frozenset({bool, float, type(None)})


class LimitError(jinja2.TemplateError):
    pass


class Meter:
    def __init__(self, variables: Any) -> None:
        self.check_at = time.monotonic() + _CHECK_SECONDS
        self.written = 0  # pieces of output, each a pointer in some buffer
        self._variables, self._begun = variables, time.thread_time()
        self._chat_weight: int | None = None
        self._made: list[Any] = []  # values that the template has made, which may still be alive
        self._weights: dict[int, tuple[Any, int]] = {}  # by id, with the value that keeps the id its own
        self._size, self._room = 0, _FREE_BYTES

    def close(self) -> None:
        refund(self._room - _FREE_BYTES)

    def check_time(self) -> None:
        seconds = time.thread_time() - self._begun
        if is_abandoned():
            raise LimitError("its request has ended")
        if seconds > _LEAST_SECONDS and seconds > (most := _LEAST_SECONDS + self._chat() / _BYTES_A_SECOND):
            raise LimitError(f"it ran for more than {most:.0f} s")
        if seconds > _MOST_SECONDS:
            raise LimitError(f"it ran for more than {_MOST_SECONDS} s")
        self.expect(0)
        self.check_at = time.monotonic() + _CHECK_SECONDS

    def expect(self, size: int) -> None:
        """Before that much is allocated."""
        if self._size + 8 * self.written + size <= self._room:
            return
        self._forget_the_dead()
        needed = self._size + 8 * self.written + size
        self._check_size(needed)
        # With some to spare, so that the dead are looked for less and less often.
        if (room := needed + self._size + _FREE_BYTES // 2) > self._room:
            spend(room - self._room)
            self._room = room

    def keep(self, value: Any, weight: int | None = None) -> Any:
        """Every value that the template makes passes through here."""
        kind = type(value)
        if kind is str:
            self._size += value.__sizeof__()
        elif kind in _PLAIN or (kind is int and value.bit_length() < 64):
            return value
        else:
            if kind is int and value.bit_length() > MOST_BITS:
                raise LimitError("it made a number that is too large")
            if weight is not None:
                self._weights[id(value)] = value, weight
            self._check_size(self.weigh(value))
            self._size += _own_size(value)
        self._made.append(value)
        if self._size > self._room:
            self.expect(0)
            self.tick()
        return value

    def tick(self) -> None:
        if time.monotonic() > self.check_at:
            self.check_time()

    def weigh(self, value: Any) -> int:
        if isinstance(value, _TEXTS):
            return len(value) * (1 if value.isascii() else 4) + 8
        if type(value) in _PLAIN:
            return 16
        if isinstance(value, int):
            return 16 + value.bit_length() // 3
        if known := self._weights.get(id(value)):
            return known[1]
        if isinstance(value, dict):
            weight = ITEM_BYTES + sum(map(self.weigh, value)) + sum(map(self.weigh, value.values()))
        elif isinstance(value, _COLLECTIONS):
            weight = ITEM_BYTES + sum(map(self.weigh, value))
        elif isinstance(value, range):
            return ITEM_BYTES + len(value) * (16 + max(abs(value.start), abs(value.stop)).bit_length() // 3)
        else:
            return ITEM_BYTES + (self.weigh(value.__self__) if isinstance(value, MethodType) else 0)
        if weight > 16 * ITEM_BYTES:
            self._weights[id(value)] = value, weight
        return weight

    def keep_part(self, part: Any) -> Any:
        """A slice weighs no more than what it was cut from, so it needn't be weighed."""
        self._size += sys.getsizeof(part)
        self._made.append(part)
        if self._size > self._room:
            self.expect(0)
            self.tick()
        return part

    def _chat(self) -> int:
        if self._chat_weight is None:
            self._chat_weight = self.weigh(self._variables)
        return self._chat_weight

    def _check_size(self, size: int) -> None:
        if size > _LEAST_BYTES and size > (most := _LEAST_BYTES + _TIMES_THE_CHAT * self._chat()):
            raise LimitError(f"it needed more than {format_size(most)} of memory")

    def _forget_the_dead(self) -> None:
        """The youngest first, as it may be all that holds an older one."""
        weights = {key: weight for key, (_, weight) in self._weights.items()}
        made, alive = list(dict(zip(map(id, self._made), self._made, strict=True)).values()), list[Any]()
        self._weights, self._made = {}, alive
        made.append(object())
        value = made.pop()
        unheld = sys.getrefcount(value)
        while made:
            value = made.pop()
            if sys.getrefcount(value) > unheld:
                alive.append(value)
        alive.reverse()
        self._weights = {id(value): (value, weights[id(value)]) for value in alive if id(value) in weights}
        self._size = sum(map(_own_size, alive))


def _own_size(value: Any) -> int:
    """With the texts that nothing else holds, as those that `split` makes."""
    size: int = sys.getsizeof(value)
    if type(value) in (list, tuple) and value and type(value[0]) in (str, bytes):
        size += sum(sys.getsizeof(item) for item in value if sys.getrefcount(item) <= _HELD_ONCE)
    return size


_HELD_ONCE = max(sys.getrefcount(item) for item in [object()])
