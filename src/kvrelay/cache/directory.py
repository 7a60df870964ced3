"""The names of the pages that a worker could lend, in any tier, and who follows them."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from kvrelay.cache.names import PageName


class NameChanges:
    """What one follower has yet to hear. Opposite changes cancel, so the cache bounds its size."""

    def __init__(self, names: Iterator[PageName], on_change: Callable[[], None]) -> None:
        self._is_stored = dict.fromkeys(names, True)
        self._on_change = on_change

    def __len__(self) -> int:
        return len(self._is_stored)

    def note(self, name: PageName, is_stored: bool) -> None:
        if self._is_stored.pop(name, None) is None:
            self._is_stored[name] = is_stored
            self._on_change()

    def take(self, most: int) -> tuple[list[PageName], list[PageName]]:
        """Names stored and names evicted, at most `most` in all."""
        changes = [self._is_stored.popitem() for _ in range(min(most, len(self)))]
        stored = [name for name, is_stored in changes if is_stored]
        return stored, [name for name, is_stored in changes if not is_stored]


class Directory:
    """Each tier adds and removes its own copy of a name."""

    def __init__(self) -> None:
        self._copies: dict[PageName, int] = {}
        self._followers: list[NameChanges] = []

    def add(self, name: PageName) -> None:
        self._copies[name] = copies = self._copies.get(name, 0) + 1
        if copies == 1:
            for follower in self._followers:
                follower.note(name, True)

    def remove(self, name: PageName) -> None:
        if copies := self._copies.pop(name) - 1:
            self._copies[name] = copies
        else:
            for follower in self._followers:
                follower.note(name, False)

    def leading(self, names: Sequence[PageName]) -> int:
        """How many of `names`, from the first on, are here."""
        return next((at for at, name in enumerate(names) if name not in self._copies), len(names))

    def about_leading(self, names: Sequence[PageName]) -> int:
        """The same by bisection, which is off if a page has gone before its child."""
        if not names or names[0] not in self._copies:
            return 0
        return bisect_left(names, True, key=lambda name: name not in self._copies)

    @contextlib.contextmanager
    def followed(self, on_change: Callable[[], None]) -> Iterator[NameChanges]:
        """The changes begin with every name that is here now."""
        changes = NameChanges(iter(self._copies), on_change)
        self._followers.append(changes)
        try:
            yield changes
        finally:
            self._followers.remove(changes)
