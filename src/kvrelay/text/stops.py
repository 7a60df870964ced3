"""Finds stop strings in a text that arrives piece by piece."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, except for an ending that may yet become a stop string.

    What is held is shorter than the longest stop string, so the time is linear in the text.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """The text that is now safe to send. Once `matched` is set, the text is complete."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = [
            (start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if found:
            start, _, self.matched = min(found)
            self._held = ""
        else:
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
