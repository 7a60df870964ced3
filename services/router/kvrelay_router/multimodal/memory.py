"""Bounds the files and tensors that a router holds for all of its requests together."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kvrelay.errors import Overloaded, TooLarge
from kvrelay_router.core.media import Media, MediaFile, MediaSource


class MediaMemory:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        # Requests about the same picture share one copy of its tensors.
        self._tensors: dict[bytes, bytes] = {}
        self._holders: Counter[bytes] = Counter()

    @contextmanager
    def share(self) -> Iterator["MediaReservation"]:
        """All that one call takes is given back at the end of the block."""
        reservation = MediaReservation(self)
        try:
            yield reservation
        finally:
            self.held_bytes -= reservation.file_bytes
            for digest in reservation.tensors:
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest]
                    self.held_bytes -= len(self._tensors.pop(digest))

    def take(self, count: int) -> None:
        if self.held_bytes + count > self.max_bytes:
            raise Overloaded("The router holds too many images and videos. Try again later.")
        self.held_bytes += count

    def hold(self, digest: bytes, tensors: bytes) -> bytes:
        if digest not in self._tensors:
            self.take(len(tensors))
            self._tensors[digest] = tensors
        self._holders[digest] += 1
        return self._tensors[digest]


class MediaReservation:
    def __init__(self, memory: MediaMemory) -> None:
        self._memory = memory
        self.file_bytes = 0
        self.tensors: dict[bytes, bytes] = {}
        self._tensor_bytes = 0
        self._inline: set[int] = set()
        self._sources: Sequence[MediaSource] = ()
        self._files: list[MediaFile] = []  # of those sources

    def hold_inline(self, sources: Iterable[MediaSource]) -> None:
        """What came in the request stays in memory with it. A batch's prompts may share it."""
        for source in sources:
            if id(source.content) not in self._inline:
                self._inline.add(id(source.content))
                self.take(source.size)

    def take(self, count: int) -> None:
        self._check_fits_alone(count)
        self._memory.take(count)
        self.file_bytes += count

    async def files_of(
        self, sources: Sequence[MediaSource], read: Callable[[], Awaitable[list[MediaFile]]]
    ) -> list[MediaFile]:
        """Read once for all the prompts of a batch that share them. `read` calls `take`."""
        if [*map(id, sources)] != [*map(id, self._sources)]:
            self.drop_files()
            self._sources, self._files = sources, await read()
        return self._files

    def drop_files(self) -> None:
        """Once the call's last prompt has its tensors."""
        count = sum(len(each.data) for each in self._files)
        self._memory.held_bytes -= count
        self.file_bytes -= count
        self._sources, self._files = (), []

    def keep(self, media: Media) -> Media:
        for digest, tensors in media.tensors.items():
            if digest not in self.tensors:
                self._check_fits_alone(len(tensors))
                self.tensors[digest] = self._memory.hold(digest, tensors)
                self._tensor_bytes += len(tensors)
        return replace(media, tensors={digest: self.tensors[digest] for digest in media.tensors})

    def _check_fits_alone(self, count: int) -> None:
        """Trying again would not help."""
        if self.file_bytes + self._tensor_bytes + count > self._memory.max_bytes:
            raise TooLarge(
                f"The request's images and videos, with their tensors, need more than "
                f"{self._memory.max_bytes} bytes (--media-memory-mb): send fewer in one call."
            )
