"""Steps as plain integers, on their way from rank 0 to the other ranks of its worker."""

from array import array
from collections.abc import Iterator, Sequence
from typing import IO

from kvrelay.scheduler.step import Step

_ARRAYS = (
    "tokens",
    "positions",
    "slots",
    "row_starts",
    "kv_lengths",
    "page_starts",
    "pages",
    "draw_rows",
)


def write_step(step: Step, pipes: Sequence[IO[bytes]]) -> None:
    if not pipes:
        return
    arrays = [getattr(step, name) for name in _ARRAYS]
    header = array("i", [step.most_rows, *map(len, arrays)])
    message = b"".join([header, *arrays])
    for pipe in pipes:
        pipe.write(message)
        pipe.flush()


def read_steps(pipe: IO[bytes], page_size: int) -> Iterator[Step]:
    """Until the pipe closes. These steps have their arrays, but no sequences and no draws."""

    def read(count: int) -> "array[int]":
        values = array("i")
        values.fromfile(pipe, count)
        return values

    try:
        while True:
            step = Step(page_size)
            step.most_rows, *lengths = read(1 + len(_ARRAYS))
            for name, length in zip(_ARRAYS, lengths, strict=True):
                setattr(step, name, read(length))
            yield step
    except EOFError:
        return
