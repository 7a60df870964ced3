"""A model's cache groups, in pages. Layers that keep their KV equally long form a group.

The full group keeps every token, in one page for each block of `page_size` tokens. What the other
groups keep depends on where a sequence stands, and is called its tail: the last blocks of each
window, and one recurrent state. All pages are the same size, and come from one pool.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Window(NamedTuple):
    """Layers with one sliding window, or one size of attention chunk."""

    tokens: int
    is_chunked: bool
    width: int  # pages for each block: one page holds only some of the layers

    def start(self, position: int) -> int:
        """The first token that the row at `position` attends to."""
        if self.is_chunked:
            return position - position % self.tokens
        return max(0, position + 1 - self.tokens)


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[Window, ...] = ()
    state_pages: int = 0  # that hold the state of all recurrent layers

    @property
    def has_tail(self) -> bool:
        return bool(self.windows or self.state_pages)

    @property
    def window_width(self) -> int:
        """Pages for one block of every window."""
        return sum(window.width for window in self.windows)
