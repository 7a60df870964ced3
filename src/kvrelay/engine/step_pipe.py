"""Steps and changes to the model, on their way from rank 0 to the other ranks of its worker."""

import pickle
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from kvrelay.engine.changes import Change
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
_RARE_FIELDS = (
    "pooled_rows",
    "adapter_rows",
    "embedded_rows",
    "embeds",
    "placed_rows",
    "placed_positions",
    "leads",
)


def write_step(step: Step, pipes: Sequence[IO[bytes]]) -> None:
    if pipes:
        rare = {name: value for name in _RARE_FIELDS if (value := getattr(step, name))}
        _write(pipes, step.most_rows, [getattr(step, name) for name in _ARRAYS], rare)


def write_change(change: Change, pipes: Sequence[IO[bytes]]) -> None:
    if pipes:
        _write(pipes, 0, [array("i")] * len(_ARRAYS), change)


def _write(
    pipes: Sequence[IO[bytes]], most_rows: int, arrays: "list[array[int]]", rest: object
) -> None:
    pickled = pickle.dumps(rest) if rest else b""
    message = b"".join([array("i", [most_rows, len(pickled), *map(len, arrays)]), *arrays, pickled])
    for pipe in pipes:
        pipe.write(message)
        pipe.flush()


def read_steps(
    pipe: IO[bytes], page_size: int, on_change: Callable[[Change], object] | None = None
) -> Iterator[Step]:
    """Until the pipe closes. These steps have their arrays, but no sequences and no draws."""

    def read(count: int) -> "array[int]":
        values = array("i")
        values.fromfile(pipe, count)
        return values

    try:
        while True:
            step = Step(page_size)
            step.most_rows, pickled, *lengths = read(2 + len(_ARRAYS))
            for name, length in zip(_ARRAYS, lengths, strict=True):
                setattr(step, name, read(length))
            rest = pickle.loads(pipe.read(pickled)) if pickled else {}  # only our parent writes
            if isinstance(rest, dict):
                vars(step).update(rest)
                yield step
            elif on_change:
                on_change(rest)
    except EOFError:
        return
