"""For a template that writes no calls that we know. Its model is taught Hermes' calls, in plain text."""

import json

from ovserve.chat.formats.base import Json
from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.messages import Message


class Generic(Hermes):
    def matches(self, template: str) -> bool:
        return True

    def template_inputs(self, messages: list[Message], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        written = [Message("system", [self._instructions(tools)])] if tools else []
        for message in messages:
            parts = [*message.parts, *(f"\n{self._call(call['function'])}" for call in message.calls)]
            role = "user" if message.role == "tool" else message.role
            parts = ["<tool_response>\n", *parts, "\n</tool_response>"] if message.role == "tool" else parts
            if written and written[-1].role == role and message.role in ("system", "tool"):
                written[-1].extend(parts)
            else:
                written.append(Message(role, parts, message.reasoning))
        return super().template_inputs(written, [])

    def _instructions(self, tools: list[Json]) -> str:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._call({"name": "NAME", "arguments": {"KEY": "VALUE"}})
        return f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"

    def _call(self, function: Json) -> str:
        return f"{self.call_start}\n{json.dumps(function, ensure_ascii=False)}\n{self.call_end}"
