"""Ends a text at its first stop string, however the text is cut into pieces."""


class StopFilter:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None
        self.active = True

    def feed(self, piece: str, *, last: bool) -> str:
        """The text that is now certain. What may be the start of a stop string is held back."""
        text, self._held = self._held + piece, ""
        if not self.active:
            return text
        # The stop that is completed first wins, as it would if the text came a character at a time.
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            _, start, self.matched = min(found)
            return text[:start]
        certain = len(text) if last else min((_overlap_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
