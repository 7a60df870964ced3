"""Finds stop strings in a text that arrives piece by piece."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, except for an ending that may yet become a stop string.

    What is held is no longer than the longest stop string, so the time is linear in the text.
    """

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Once `matched` is set, the text is complete.

        Without `may_stop`, a stop string that ends in this piece is ordinary text.
        """
        if not self._stops:
            return piece
        text = self._held + piece
        found = [
            (start, len(stop), stop)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if found and may_stop:
            start, length, self.matched = min(found)
            self._held = ""
            return text[: start + length if self._keep_match else start]
        start = self._start_of_possible_stop(text)
        self._held = text[start:]
        return text[:start]

    def release(self) -> str:
        """What is still held, for when the text ends some other way."""
        held, self._held = self._held, ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                ending = text[start:]
                if any(stop.startswith(ending) for stop in self._stops):
                    return start
        return len(text)
