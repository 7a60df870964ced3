"""The `s` of a program, and its branches."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from kvrelay.client.batches import DEFAULT_CONCURRENCY, map_in_threads
from kvrelay.client.blocking import Client
from kvrelay.client.options import Options, merge_options
from kvrelay.client.programs.expressions import Expression, as_expression, begin_turn, end_turn
from kvrelay.client.programs.transcript import Transcript

_SEEDS_PER_FORK = 1_000_003


class ProgramState:
    """Grows by `+=`, which runs at once. `state[name]` is what a `gen` or `select` gave."""

    def __init__(self, client: Client, options: Options) -> None:
        self.ret_value: Any = None
        self._client = client
        self._options = options
        self._transcript = Transcript()
        self._branches: list[_Branch] = []  # one list for the whole run

    def __iadd__(self, part: str | Expression) -> Self:
        self._append(as_expression(part))
        return self

    def __getitem__(self, name: str) -> Any:
        return self._current().variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._transcript = self._current().with_variable(name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._current().variables

    def system(self) -> contextlib.AbstractContextManager[None]:
        return self._turn("system")

    def user(self) -> contextlib.AbstractContextManager[None]:
        return self._turn("user")

    def assistant(self) -> contextlib.AbstractContextManager[None]:
        """For a turn that takes several statements: `with s.assistant(): ...`."""
        return self._turn("assistant")

    def fork(self, size: int = 1) -> "Forks":
        """Branches that each carry on from here, and leave this state as it is."""
        transcript = self._current()
        branches = [_Branch(self, transcript, len(self._branches) + index) for index in range(size)]
        self._branches += branches
        return Forks(self, branches)

    def sync(self) -> None:
        """Runs, all at once, what has been appended to any branch of this run."""
        if unfinished := [branch for branch in self._branches if branch.pending]:
            map_in_threads(_Branch.run_pending, unfinished, DEFAULT_CONCURRENCY)

    def text(self) -> str:
        """All the text so far. With roles, a line "role: content" for each turn."""
        transcript = self._current()
        lines = [f"{role}: {content}" for role, content in transcript.turns]
        return transcript.plain_text or "\n".join(lines)

    def messages(self) -> list[dict[str, Any]]:
        return self._current().messages()

    def variables(self) -> dict[str, Any]:
        return dict(self._current().variables)

    def get_meta_info(self, name: str) -> dict[str, Any]:
        """Token counts and route for a `gen`; the logprobs of each choice for a `select`."""
        return self._current().meta_info[name]

    def _append(self, expression: Expression) -> None:
        transcript = self._transcript
        for step in expression.steps:
            transcript = step(transcript, self._client, self._options)
        self._transcript = transcript

    def _current(self) -> Transcript:
        return self._transcript

    @contextlib.contextmanager
    def _turn(self, role: str) -> Iterator[None]:
        self._append(begin_turn(role))
        try:
            yield
        finally:
            self._append(end_turn())


class _Branch(ProgramState):
    """Defers `+=` until a branch is read, so that a loop over branches runs them together."""

    def __init__(self, parent: ProgramState, transcript: Transcript, number: int) -> None:
        options = parent._options
        if (seed := options.get("sampling_seed")) is not None:
            # Or branches with the same prompt would all give the same answer.
            options = merge_options(options, {"sampling_seed": seed * _SEEDS_PER_FORK + number + 1})
        super().__init__(parent._client, options)
        self._transcript = transcript
        self._branches = parent._branches
        self.pending: deque[Expression] = deque()

    def run_pending(self) -> None:
        while self.pending:
            super()._append(self.pending[0])
            self.pending.popleft()

    def _append(self, expression: Expression) -> None:
        self.pending.append(expression)

    def _current(self) -> Transcript:
        if self.pending:
            self.sync()
        return self._transcript


class Forks:
    """The branches of one `fork`. `+=` appends to all: one part, or `function(index)` to each."""

    def __init__(self, parent: ProgramState, branches: Sequence[ProgramState]) -> None:
        self._parent = parent
        self._branches = branches
        self._inherited = parent.variables().keys()

    def __len__(self) -> int:
        return len(self._branches)

    def __iter__(self) -> Iterator[ProgramState]:
        return iter(self._branches)

    def __getitem__(self, index: int) -> ProgramState:
        return self._branches[index]

    def __setitem__(self, index: int, branch: ProgramState) -> None:
        """Python ends `forks[0] += part` with this."""
        if branch is not self._branches[index]:
            raise TypeError("A branch cannot be replaced.")

    def __iadd__(self, part: str | Expression | Callable[[int], str | Expression]) -> Self:
        for index, branch in enumerate(self._branches):
            branch += part(index) if callable(part) else part
        return self

    def join(self) -> None:
        """Gives the parent each variable that the branches added, as a list of their values."""
        found = [branch.variables() for branch in self._branches]
        for name in dict.fromkeys(name for each in found for name in each):
            if name not in self._inherited:
                self._parent[name] = [each[name] for each in found if name in each]
