"""What a parser has found in a reply since it was last asked."""

import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple


class CallPart(NamedTuple):
    """Only the first part of a call has its id and name."""

    position: int  # among the reply's calls
    arguments: str
    id: str | None = None
    name: str | None = None


class ReplyParts(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[CallPart, ...] = ()


def join_parts(parts: Iterable[ReplyParts]) -> ReplyParts:
    """With one part for each call."""
    listed = list(parts)
    if len(listed) == 1 and not listed[0].calls:
        return listed[0]
    return ReplyParts(
        "".join(each.content for each in listed),
        "".join(each.reasoning for each in listed),
        join_calls(call for each in listed for call in each.calls),
    )


class PartsCollector:
    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.call_count = 0
        self._calls: list[CallPart] = []

    def begin_call(self, name: str) -> None:
        self._calls.append(CallPart(self.call_count, "", f"call_{secrets.token_hex(12)}", name))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        self._calls.append(CallPart(self.call_count - 1, text))

    def drain(self) -> ReplyParts:
        parts = ReplyParts("".join(self.content), "".join(self.reasoning), join_calls(self._calls))
        for collected in (self.content, self.reasoning, self._calls):
            collected.clear()
        return parts


def join_calls(parts: Iterable[CallPart]) -> tuple[CallPart, ...]:
    calls = (list(group) for _, group in groupby(parts, lambda part: part.position))
    return tuple(
        call[0]._replace(arguments="".join(part.arguments for part in call)) for call in calls
    )
