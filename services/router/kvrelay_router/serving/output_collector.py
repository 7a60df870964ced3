"""Gathers the deltas of an unstreamed call, in little memory, and counts what that takes."""

from array import array

from kvrelay.core.sampling_params import SampledToken
from kvrelay_router.parsers.tool_call_parser import ToolCallDelta, join_tool_calls
from kvrelay_router.runtime.request_memory import hold_results, token_bytes
from kvrelay_router.serving.output_processor import Delta

_BYTES_PER_BARE_TOKEN = 16
_BYTES_PER_CALL_PART = 160


class OutputCollector:
    def __init__(self) -> None:
        self._answers: dict[int, _WholeAnswer] = {}
        self.serializing_seconds = 0.0

    def add(self, delta: Delta) -> None:
        if (answer := self._answers.get(delta.answer_index)) is None:
            answer = self._answers[delta.answer_index] = _WholeAnswer(delta)
        hold_results(answer.add(delta))
        self.serializing_seconds += delta.serializing_seconds

    def as_deltas(self) -> list[Delta]:
        """Each answer as one delta, in the order of their indices."""
        return [answer.as_delta() for _, answer in sorted(self._answers.items())]


class _WholeAnswer:
    def __init__(self, first: Delta) -> None:
        self._first = self._last = first
        self._text, self._reasoning = bytearray(), bytearray()
        self._calls: list[ToolCallDelta] = []
        self._ids, self._logprobs, self._offsets = array("I"), array("d"), array("I")
        self._states: list[bytes] = []
        logprobs = first.request.logprobs
        self._further_logprobs = logprobs.entries_per_position - 1 if logprobs else 0
        self._tokens: list[SampledToken] = []  # in place of the ids, if they bring further logprobs

    def add(self, delta: Delta) -> int:
        """Returns about how many bytes it keeps of the delta."""
        self._last = delta
        text, reasoning = delta.text.encode(), delta.reasoning.encode()
        self._text += text
        self._reasoning += reasoning
        self._calls += delta.calls
        self._offsets.extend(delta.text_offsets)
        self._states += delta.hidden_states
        if self._further_logprobs:
            self._tokens += delta.tokens
            for_each_token = token_bytes(self._further_logprobs)
        else:
            for token in delta.tokens:
                self._ids.append(token.id)
                self._logprobs.append(token.logprob)
            for_each_token = _BYTES_PER_BARE_TOKEN
        return (
            len(delta.tokens) * for_each_token
            + len(text)
            + len(reasoning)
            + len(delta.calls) * _BYTES_PER_CALL_PART
            + sum(map(len, delta.hidden_states))
        )

    def as_delta(self) -> Delta:
        pairs = zip(self._ids, self._logprobs, strict=True)
        return self._last._replace(
            prompt=self._first.prompt,
            text=self._text.decode(),
            reasoning=self._reasoning.decode(),
            calls=join_tool_calls(self._calls),
            tokens=self._tokens or [SampledToken(token_id, logprob) for token_id, logprob in pairs],
            text_offsets=self._offsets.tolist(),
            hidden_states=self._states,
        )
