"""Which pages each worker has, by the same names that it uses."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from operator import or_

from kvrelay.cache.names import NAME_BYTES, PageName, extend_names, root_name, split_evenly
from kvrelay.media.layout import MediaLayout
from kvrelay.v1 import worker_pb2 as pb

_REPORT_SECONDS = 1.0  # by then a worker has named the pages of a request that has ended


class KnownPages:
    """A guide to placement only: the worker itself decides what is reused."""

    __slots__ = ("_expected", "_expected_again", "_stored")

    def __init__(self) -> None:
        self._stored: set[PageName] = set()
        self._expected: set[PageName] = set()  # of what this router has sent there
        self._expected_again: Counter[PageName] = Counter()  # by so many more requests

    def __len__(self) -> int:
        return len(self._stored)

    def update(self, stored: bytes, evicted: bytes) -> None:
        self._stored.update(split_evenly(stored, NAME_BYTES))
        self._stored.difference_update(split_evenly(evicted, NAME_BYTES))

    def expect(self, names: Sequence[PageName]) -> None:
        self._expected_again.update(self._expected.intersection(names))
        self._expected.update(names)

    def stop_expecting(self, names: Sequence[PageName]) -> None:
        asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._forget, names)

    def has(self, name: PageName, or_expected: bool = True) -> bool:
        return name in self._stored or (or_expected and name in self._expected)

    @staticmethod
    def which_have(known: Sequence["KnownPages"], name: PageName, or_expected: bool) -> list[bool]:
        """`has` for each. In loops this short, the processor overlaps the waits for memory."""
        stored = [name in each._stored for each in known]
        expected = [name in each._expected for each in known] if or_expected else []
        return list(map(or_, stored, expected)) if True in expected else stored

    def leading(self, names: Sequence[PageName], or_expected: bool = True, known: int = 0) -> int:
        """How many of a prompt's pages it has, given that it has the first `known`.

        Leaves are evicted first, so a search finds out: in growing strides, then by halves.
        """
        stored, expected = self._stored, self._expected if or_expected else ()
        most, stride = len(names), 1
        while known < most:
            page = min(known + stride - 1, (known + most) // 2)
            if names[page] in stored or names[page] in expected:
                known, stride = page + 1, 8 * stride
            else:
                most = page
        return known

    def _forget(self, names: Sequence[PageName]) -> None:
        for name in names:
            if not (others := self._expected_again.pop(name, 0)):
                self._expected.remove(name)
            elif others > 1:
                self._expected_again[name] = others - 1


class PromptNames:
    """The page names of a sequence, whose `tokens` may grow. They depend on a worker's weights."""

    def __init__(
        self,
        tokens: list[int],
        salt: str,
        adapter_id: str,
        embeds: bytes,
        media: MediaLayout | None = None,
    ) -> None:
        self.tokens = tokens
        self._media = media
        self._root_parts = (salt, adapter_id, embeds)
        self._by_model: dict[str, tuple[PageName, list[PageName]]] = {}

    def on(self, worker: pb.WorkerDescription) -> list[PageName]:
        """Do not keep the list: it grows with the tokens."""
        if not worker.page_size:  # a worker that reports no names
            return []
        if (model_id := worker.model_id) not in self._by_model:
            self._by_model[model_id] = root_name(model_id, *self._root_parts), []
        root, names = self._by_model[model_id]
        if len(names) < len(self.tokens) // worker.page_size:
            extend_names(names, root, self.tokens, worker.page_size, self._media)
        return names
