"""What a prompt has besides tokens: images in their places, and the prefixes that later turns will share."""

from dataclasses import replace

from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.events import Image
from ovserve.errors import RequestError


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
    """Where a model with recurrent state should save it for the prefix cache."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._think = tokenizer.added.get(chat_format.thinking.start)
        self._headers = [tokenizer.encode(text) for text in (chat_format.user_header, chat_format.assistant_header)]
        self._turn_starts = {header[0] for header in self._headers}.intersection(tokenizer.added.values())

    def find(self, tokens: list[int]) -> tuple[int, ...]:
        starts = self._turn_starts
        turns = [place for place, token in enumerate(tokens) if token in starts]
        users, assistants = (
            [turn + len(header) for turn in turns if tokens[turn : turn + len(header)] == header]
            for header in self._headers
        )
        # The template drops the thinking of a whole tool loop as soon as the user speaks again.
        loop = [end for end in assistants if tokens[end : end + 1] == [self._think]]
        # A new chat shares the system prompt and tools, and the next turn shares all before this reply.
        ends = {*users[:1], *loop[:1], *(assistants[-1:] or [len(tokens)])}
        return tuple(sorted({min(end, len(tokens) - 1) for end in ends}))
