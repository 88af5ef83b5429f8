"""Where a chat format puts the calls that it reads."""

from collections.abc import Callable
from typing import Any

from ovserve.chat.parsing.arguments import ToolSchemas
from ovserve.chat.parsing.reader import Reading
from ovserve.chat.parsing.values import decoded, dumps
from ovserve.common.constraint import Constraint

Emit = Callable[[str], None]
Call = tuple[str, dict[str, Any]]


class CallSink:
    """Takes one reply's calls. It refuses one of a strict tool that the grammar missed and that doesn't fit."""

    def __init__(
        self, tools: ToolSchemas, begin: Callable[[str], Emit], constraint: Constraint | None, *, parallel: bool
    ) -> None:
        """`begin` announces a call by its name, and gives what takes the JSON of its arguments."""
        self.tools, self._begin, self._parallel = tools, begin, parallel
        self.strict = constraint.tools if constraint else frozenset()
        self.enforced = constraint is not None  # a grammar holds calls that start as the format's heads do

    def stream(self, name: str, read: Callable[[Emit, bool], Reading[None]], *, enforced: bool) -> Reading[bool]:
        """Makes a call whose arguments `read` emits as JSON. It is told if they are exact, and so need no repair."""
        if enforced or name not in self.strict:
            yield from read(self._begin(name), name in self.strict)
            return True
        yield from read((pieces := list[str]()).append, False)
        if is_allowed := self._is_allowed(name, decoded("".join(pieces))):
            self._begin(name)("".join(pieces))
        return is_allowed

    def add(self, calls: list[Call]) -> bool:
        """Makes calls that have been read whole. False if there are none, or one is refused."""
        if not all(self._is_allowed(*call) for call in calls):
            return False
        for name, arguments in calls if self._parallel else calls[:1]:
            self._begin(name)(dumps(arguments))
        return bool(calls)

    def _is_allowed(self, name: str, arguments: Any) -> bool:
        return name not in self.strict or (arguments is not None and self.tools.expected(name).fits(arguments))
