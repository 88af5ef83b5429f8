"""What a prompt has besides tokens: images in their places, and the points where later turns will part from it."""

from dataclasses import replace

from ovserve.chat.parsing.markup import THINK
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.events import Image
from ovserve.errors import RequestError

_TURN = "<|im_start|>"


def place_images(tokens: list[int], images: list[Image], placeholder: int) -> tuple[list[int], tuple[Image, ...]]:
    """The template writes one placeholder for an image, which has one for each of its tokens."""
    places = [place for place, token in enumerate(tokens) if token == placeholder]
    if len(places) != len(images):
        raise RequestError("The model's chat template has no place for the images.", "messages")
    expanded, placed = tokens[: places[0]], []
    for image, place, following in zip(images, places, [*places[1:], len(tokens)], strict=True):
        placed.append(replace(image, start=len(expanded)))
        expanded += [placeholder] * (image.rows * image.columns) + tokens[place + 1 : following]
    return expanded, tuple(placed)


class Boundaries:
    """Only a model with recurrent state needs them, and those all use ChatML."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._turn, self._think = tokenizer.added.get(_TURN), tokenizer.added.get(THINK)
        self._headers = {role: tokenizer.encode(f"{_TURN}{role}\n") for role in ("user", "assistant")}

    def find(self, tokens: list[int]) -> tuple[int, ...]:
        turns = [place for place, token in enumerate(tokens) if token == self._turn]
        users, assistants = (
            [turn + len(header) for turn in turns if tokens[turn : turn + len(header)] == header]
            for header in self._headers.values()
        )
        # The template drops the thinking of a whole tool loop as soon as the user speaks again.
        loop = [end for end in assistants if tokens[end : end + 1] == [self._think]]
        # A new chat shares the system prompt and tools, and the next turn shares all before this reply.
        ends = {*users[:1], *loop[:1], *(assistants[-1:] or [len(tokens)])}
        return tuple(sorted({min(end, len(tokens) - 1) for end in ends}))
