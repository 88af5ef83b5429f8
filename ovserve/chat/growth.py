"""How much a template's operators, filters and methods could allocate, found before they are run."""

import re
from collections.abc import Callable, Sized
from typing import Any

from ovserve.chat.meter import ITEM_BYTES, MOST_BITS, LimitError, Meter

# These take more than linear time, or can't be interrupted, and no chat needs them on a long text.
_SLOW = frozenset({"urlize", "wordwrap", "striptags", "pprint", "encode", "decode", "strftime_now", "unescape"})
_SLOW_BYTES, _SLOW_TIMES = 16 << 10, 256
_SEARCHES = frozenset({"strip", "lstrip", "rstrip", "trim", "rsplit", "rfind", "rindex", "rpartition"})
_MOST_COMPARISONS = 1 << 30
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"})
_SPLITTING = frozenset({"split", "rsplit", "splitlines"})
# Given a text, these make an object of each character or word.
_ITEMISING = frozenset(
    {"list", "sort", "groupby", "unique", "title", "wordcount", "map", "select", "reject", "selectattr", "rejectattr"}
    | {"fromkeys", "maketrans", "dict", "namespace", "union", "symmetric_difference", "issubset"}
)
_WRITING = frozenset(
    {"string", "safe", "e", "escape", "forceescape", "urlencode", "xmlattr", "upper", "lower", "capitalize", "casefold"}
    | {"swapcase", "hex", "truncate", "trim", "raise_exception"}
)
_ESCAPED_TIMES = 6
_NUMBER = re.compile(r"\d+")
_Estimate = Callable[[Meter, Any, list[Any]], int]


def of_call(meter: Meter, name: str, subject: Any, arguments: list[Any]) -> int:
    """`subject` is a filter's input, or the object whose method it is."""
    if name in _SEARCHES and arguments and meter.weigh(subject) * meter.weigh(arguments[0]) > _MOST_COMPARISONS:
        raise LimitError(f"it gave `{name}` too much to search for")
    if name in _SLOW:
        if (weight := meter.weigh(subject) + meter.weigh(arguments)) > _SLOW_BYTES:
            raise LimitError(f"it gave `{name}` more than {_SLOW_BYTES >> 10} KiB")
        return weight * max(_SLOW_TIMES, meter.weigh(arguments))
    if estimate := _ESTIMATES.get(name):
        return estimate(meter, subject, arguments)
    if name in _PADDING:
        return written(meter, subject) + _largest(arguments) * (ITEM_BYTES if name != "center" else 4)
    if name in _SPLITTING and isinstance(subject, str | bytes):
        given: Any = arguments[0] if arguments and isinstance(arguments[0], type(subject)) else None
        return meter.weigh(subject) + ITEM_BYTES * (subject.count(given) if given else len(subject) // 2)
    if name in _ITEMISING:
        return sum(
            2 * ITEM_BYTES * len(text) for text in (subject, *arguments) if isinstance(text, str | bytes | range)
        )
    return written(meter, subject) + sum(written(meter, each) for each in arguments) if name in _WRITING else 0


def written(meter: Meter, value: Any) -> int:
    """As text."""
    return meter.weigh(value) * (1 if isinstance(value, str) else _ESCAPED_TIMES)


def of_product(meter: Meter, left: Any, right: Any) -> int:
    sequence, count = (right, left) if isinstance(left, int) else (left, right)
    return meter.weigh(sequence) * max(count, 0) if isinstance(sequence, Sized) and isinstance(count, int) else 0


def of_power(_meter: Meter, base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and (base.bit_length() - 1) * exponent > MOST_BITS:
        raise LimitError("it made a number that is too large")
    return 0


def of_remainder(meter: Meter, left: Any, right: Any) -> int:
    return _formatted(meter, left, list(right) if isinstance(right, tuple) else [right]) if _is_text(left) else 0


def _formatted(meter: Meter, form: Any, arguments: list[Any]) -> int:
    """Any field may show all the arguments, at any width that the form or an argument names."""
    size = written(meter, form)
    meter.expect(size * ITEM_BYTES)
    form = form.decode("latin-1") if isinstance(form, bytes) else str(form)
    if re.search(r"\{[^{}]*:[^{}]*\{", form):
        raise LimitError("it used a format whose width is a field")
    widths = [
        int(digits[:20])
        for spec in re.findall(r"[%:)][^%{}]{0,2}[^%{}a-zA-Z]*", form)
        for digits in _NUMBER.findall(spec)
    ]
    fields, starred = form.count("%") + form.count("{"), _largest(arguments) if "*" in form else 0
    return size + 4 * sum(widths) + fields * (4 * starred + sum(written(meter, each) for each in arguments))


def _replaced(meter: Meter, text: Any, arguments: list[Any]) -> int:
    """The arguments may have come by name, in any order."""
    texts = [each for each in arguments if not isinstance(each, int | None)]
    alike = _is_text(text) and all(type(each) is type(text) for each in texts)
    pairs = zip(texts, reversed(texts), strict=True)
    size = written(meter, text)
    return size + max(((text.count(old) if alike else size) * written(meter, new) for old, new in pairs), default=0)


def _joined(meter: Meter, subject: Any, arguments: list[Any]) -> int:
    """As a filter, the items come first. As a method, the separator does."""
    sides = [subject, *arguments]
    size = sum(meter.weigh(side) if isinstance(side, str) else 2 * meter.weigh(side) for side in sides)
    count = max((len(side) for side in sides if isinstance(side, Sized) and not _is_text(side)), default=None)
    texts = sorted(meter.weigh(side) for side in sides if _is_text(side))
    if count is None:  # the items are a text's characters
        return size * ITEM_BYTES + (texts[-1] * texts[-2] if len(texts) > 1 else 0)
    separators = [written(meter, side) for side in sides if not isinstance(side, Sized) or _is_text(side)]
    others = sorted(meter.weigh(side) for side in sides if isinstance(side, Sized) and not _is_text(side))
    return (
        size + count * max([*separators, *others[:-1]], default=0) + (others[-1] * others[-2] if len(others) > 1 else 0)
    )


def _indented(meter: Meter, text: Any, arguments: list[Any]) -> int:
    lines = 1 + sum(text.count(end) for end in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029") if isinstance(text, str) else 1
    return 3 * written(meter, text) + lines * (ITEM_BYTES + _largest(arguments) + meter.weigh(arguments))


def _dumped(meter: Meter, value: Any, arguments: list[Any]) -> int:
    size = 2 * meter.weigh(value)
    if not (arguments := [each for each in arguments if each is not None and not isinstance(each, bool)]):
        return size
    step, separators = (
        _largest(arguments) + sum(len(each) for each in arguments if _is_text(each)),
        meter.weigh(arguments),
    )
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list | tuple)]:
        level, depth = (
            [each for item in level for each in (item.values() if isinstance(item, dict) else item)],
            depth + 1,
        )
        meter.expect(size := size + len(level) * (2 * depth * step + separators))
    return size


def _summed(meter: Meter, items: Any, arguments: list[Any]) -> int:
    """Lists are added one by one, each time into a new one."""
    if any(isinstance(each, list | tuple) for each in arguments) and isinstance(items, Sized):
        if len(items) * (weight := meter.weigh(items) + meter.weigh(arguments)) > _MOST_COMPARISONS:
            raise LimitError("it gave `sum` too many lists")
        return 2 * weight
    return 0


def _largest(arguments: list[Any]) -> int:
    return max((abs(each) for each in arguments if isinstance(each, int)), default=0)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


_ESTIMATES: dict[str, _Estimate] = {
    "format": _formatted,
    "format_map": _formatted,
    "replace": _replaced,
    "join": _joined,
    "indent": _indented,
    "tojson": _dumped,
    "sum": _summed,
    "translate": lambda meter, text, arguments: meter.weigh(text) * meter.weigh(arguments),
    "expandtabs": lambda meter, text, arguments: meter.weigh(text) * max(8, _largest(arguments)),
}
# These are given lists for generators, so that they can be weighed.
CONSUMING = frozenset({"join", "sum"})
GROWING = frozenset({*_SLOW, *_SEARCHES, *_PADDING, *_SPLITTING, *_ITEMISING, *_WRITING, *_ESTIMATES})
