"""Reads the images of a chat. One that its user can no longer take back must not spoil every later turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ovserve.chat.images import ImageReader
from ovserve.chat.media import read_media
from ovserve.chat.messages import ImageSource, Message
from ovserve.common.allowance import spend
from ovserve.common.config import EngineConfig
from ovserve.common.events import Image
from ovserve.errors import ContextLengthError, RequestError

MAX_IMAGES = 100
# Past that, the oldest go this many at a time, so that the prefix cache is invalidated only once in as many turns.
_DROPPED_AT_ONCE = 20
_DROPPED = "[An older image was left out here, to make room for newer ones.]"


@dataclass
class _Place:
    message: Message
    index: int
    url: str
    refuses: bool
    data: bytes | None = None

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if self.refuses:
                raise
            self.data, self.message.parts[self.index] = None, f"[An image was left out here. {str(error)[:200]}]"


class Attachments:
    def __init__(self, reader: ImageReader | None, settings: EngineConfig, token_bytes: int) -> None:
        """`token_bytes` is what each token of an image takes until its request ends."""
        self._reader, self._settings, self._token_bytes = reader, settings, token_bytes

    def read(self, messages: list[Message], salt: str, context_length: int | None) -> list[Image]:
        """What is left out becomes a note in its message. With no `context_length`, no pixels are kept."""
        places, tokens = _within_the_limit(list(_places(messages))), 0
        for place in places:
            with place.noting_faults():
                if not self._reader:
                    raise RequestError("This model doesn't take images.", "messages")
                place.data = read_media(place.url, self._settings)
                tokens += self._reader.count_tokens(place.data)
            if context_length and tokens >= context_length:
                raise ContextLengthError(tokens, context_length, at_least=True)
        spend(tokens * self._token_bytes if context_length else 0)
        images = []
        for place in places:
            if self._reader and place.data is not None:
                with place.noting_faults():
                    image = self._reader.read(place.data, salt)
                    images.append(image if context_length else replace(image, pixels=b""))
        return images


def _places(messages: list[Message]) -> Iterator[_Place]:
    # A user's message after a tool's result is where clients put the result's images, if their API has no other place.
    *earlier, last = messages
    newest = last if last.role == "user" and not (earlier and earlier[-1].role == "tool") else None
    for message in messages:
        for index, part in enumerate(message.parts):
            if isinstance(part, ImageSource):
                yield _Place(message, index, part.url, refuses=message is newest)


def _within_the_limit(places: list[_Place]) -> list[_Place]:
    if (newest := sum(place.refuses for place in places)) > MAX_IMAGES:
        raise RequestError(f"A message may have {MAX_IMAGES} images, not {newest}.", "messages")
    steps = -(-max(0, len(places) - MAX_IMAGES) // _DROPPED_AT_ONCE)
    dropped = min(steps * _DROPPED_AT_ONCE, len(places) - newest)
    for place in places[:dropped]:
        place.message.parts[place.index] = _DROPPED
    return places[dropped:]
