"""Expands each image's or video's placeholder token, or finds it expanded already."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from kvrelay.core.media_layout import MediaLayout, Run
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import MediaFile, Modality

Options = Mapping[str, Any]  # JSON


@dataclass(frozen=True, slots=True)
class Prepared:
    """A family's `Item`, as the router holds it."""

    kind: Modality
    tensors: bytes
    digest: bytes
    tokens: list[int]
    row_token: int | None
    facts: Mapping[str, Any]
    opening: Sequence[int] = ()


class Placed(NamedTuple):
    """Tokens `start` to `stop` are the item's."""

    kind: Modality
    start: int
    stop: int
    digest: bytes
    facts: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Spliced:
    tokens: list[int]
    items: list[Placed]  # in the prompt's order
    layout: MediaLayout


def check_counts(
    tokens: list[int], markers: Mapping[Modality, int], files: Sequence[MediaFile]
) -> None:
    """Refuses the counts that are wrong whatever the files hold."""
    for kind, marker in markers.items():
        given = [file for file in files if file.kind == kind]
        if any(file.is_processed for file in given):
            continue  # it may hold any number of items
        places = [index for index, token in enumerate(tokens) if token == marker]
        # An expansion's markers touch, or have only the end of a row between them.
        may_be_expanded = any(later - first <= 2 for first, later in pairwise(places))
        if len(places) != len(given) and not (len(places) > len(given) > 0 and may_be_expanded):
            raise _mismatch(kind, len(places), len(given), given[0].field if given else None)


def splice(
    tokens: list[int], markers: Mapping[Modality, int], items: Sequence[tuple[str, Prepared]]
) -> Spliced:
    """`items` have the names of their fields. Those of a kind are all expanded, or none is."""
    waiting = {
        marker: deque(pair for pair in items if pair[1].kind == kind and pair[1].tokens)
        for kind, marker in markers.items()
    }
    is_expanded = {
        marker: _is_expanded(tokens.count(marker), kind, marker, waiting[marker])
        for kind, marker in markers.items()
    }
    spliced: list[int] = []
    placed: list[Placed] = []
    runs: list[Run] = []
    done = 0  # of `tokens`
    for at, token in enumerate(tokens):
        if at < done or not waiting.get(token):
            continue
        field, item = waiting[token].popleft()
        start = at - item.tokens.index(token) if token in item.tokens else at
        stop = start + len(item.tokens)
        if start < done or tokens[start:stop] != item.tokens:
            if is_expanded[token]:
                raise InvalidRequest(
                    f"{field}: the expanded placeholder at token {at} is not that of this "
                    f"{item.kind}, which has {len(item.tokens)} tokens",
                    field,
                )
            start, stop = at, at + 1
        elif not is_expanded[token] and item.tokens.count(token) > 1:
            start, stop = at, at + 1  # the next items' markers only look like its expansion
        opening = () if is_expanded[token] else item.opening
        is_wrapped = start > done and tokens[at - 1 : at + 2 : 2] == [
            item.tokens[0],
            item.tokens[-1],
        ]
        if opening and stop == at + 1 and is_wrapped:
            start, stop = at - 1, at + 2
        spliced += [*tokens[done:start], *opening]
        first = len(spliced)
        spliced += item.tokens
        placed.append(Placed(item.kind, first, len(spliced), item.digest, item.facts))
        runs += _runs(item, first)
        done = stop
    spliced += tokens[done:]
    end = len(spliced)
    placed += [
        Placed(one.kind, end, end, one.digest, one.facts) for _, one in items if not one.tokens
    ]
    return Spliced(spliced, placed, MediaLayout(tuple(runs)))


def _is_expanded(
    found: int, kind: Modality, marker: int, items: Sequence[tuple[str, Prepared]]
) -> bool:
    if found == len(items):
        return False
    expected = sum(item.tokens.count(marker) for _, item in items)
    if found == expected:
        return True
    field, otherwise = (items[0][0], f", or {expected} in all if expanded") if items else (None, "")
    raise _mismatch(kind, found, len(items), field, otherwise)


def _runs(item: Prepared, start: int) -> list[Run]:
    runs, row = [], 0
    for token, group in groupby(item.tokens):
        length = len([*group])
        if token == item.row_token:
            runs.append(Run(start, start + length, item.digest, row))
            row += length
        start += length
    return runs


def _mismatch(
    kind: Modality, found: int, given: int, field: str | None, otherwise: str = ""
) -> InvalidRequest:
    counts = f"the prompt has {found} {kind} placeholder(s) for {given} {kind}(s)"
    return InvalidRequest(f"{counts}; there must be one for each{otherwise}", field)
