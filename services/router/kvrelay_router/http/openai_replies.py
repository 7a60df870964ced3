"""The replies of `/v1/completions` and `/v1/chat/completions`."""

import time
from typing import Any, NamedTuple

from kvrelay_router.answer import Delta
from kvrelay_router.generation import ServedModel
from kvrelay_router.request import GenerationRequest

_Json = dict[str, Any]


class UsageEvents(NamedTuple):
    """Where a stream reports usage."""

    at_end: bool
    in_every_event: bool


class _Envelope:
    """What surrounds a choice, in both APIs."""

    def __init__(self, request_id: str, model_name: str, usage_events: UsageEvents) -> None:
        self._head = {"id": request_id, "created": int(time.time()), "model": model_name}
        self._usage_events = usage_events

    def whole(self, kind: str, choice: _Json, answer: Delta) -> _Json:
        return {**self._head, "object": kind, "choices": [choice], "usage": _usage(answer)}

    def events(self, kind: str, choices: list[_Json], delta: Delta) -> list[_Json]:
        usage = _usage(delta) if self._usage_events.in_every_event else None
        events = [
            {**self._head, "object": kind, "choices": [choice], "usage": usage}
            for choice in choices
        ]
        if delta.finish and self._usage_events.at_end:
            events.append({**self._head, "object": kind, "choices": [], "usage": _usage(delta)})
        return events


class CompletionReply:
    def __init__(
        self, request: GenerationRequest, model: ServedModel, usage_events: UsageEvents
    ) -> None:
        self._envelope = _Envelope(request.id, model.name, usage_events)
        self._vocabulary = model.tokenizer.vocabulary
        self._has_logprobs = request.top_logprobs is not None

    def events(self, delta: Delta) -> list[_Json]:
        return self._envelope.events("text_completion", [self._choice(delta)], delta)

    def whole(self, answer: Delta) -> _Json:
        return self._envelope.whole("text_completion", self._choice(answer), answer)

    def _choice(self, delta: Delta) -> _Json:
        return _choice("text", delta.text, self._logprobs(delta), delta)

    def _logprobs(self, delta: Delta) -> _Json | None:
        if not self._has_logprobs:
            return None
        label_of = self._vocabulary.label_of
        top_logprobs = []
        for token in delta.tokens:
            # OpenAI always lists the chosen token. Of two tokens spelled alike, the likelier stays.
            by_label: dict[str, float] = {}
            for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
                by_label.setdefault(label_of(token_id), logprob)
            top_logprobs.append(by_label)
        return {
            "tokens": [label_of(token.id) for token in delta.tokens],
            "token_logprobs": [token.logprob for token in delta.tokens],
            "top_logprobs": top_logprobs,
            "text_offset": delta.text_offsets,
        }


class ChatReply:
    def __init__(
        self, request: GenerationRequest, model: ServedModel, usage_events: UsageEvents
    ) -> None:
        self._envelope = _Envelope(request.id, model.name, usage_events)
        self._vocabulary = model.tokenizer.vocabulary
        self._has_logprobs = request.top_logprobs is not None
        self._has_sent_role = False

    def events(self, delta: Delta) -> list[_Json]:
        choices = [_choice("delta", {"content": delta.text}, self._logprobs(delta), delta)]
        if not self._has_sent_role:
            # OpenAI opens with the role alone, and some clients skip that event's content.
            self._has_sent_role = True
            opening = {"role": "assistant", "content": ""}
            choices.insert(0, _choice("delta", opening, None, delta._replace(finish=None)))
        return self._envelope.events("chat.completion.chunk", choices, delta)

    def whole(self, answer: Delta) -> _Json:
        message = {"role": "assistant", "content": answer.text}
        choice = _choice("message", message, self._logprobs(answer), answer)
        return self._envelope.whole("chat.completion", choice, answer)

    def _logprobs(self, delta: Delta) -> _Json | None:
        if not self._has_logprobs:
            return None
        content = [
            {
                **self._logprob(token.id, token.logprob),
                "top_logprobs": [self._logprob(*top) for top in token.top_logprobs],
            }
            for token in delta.tokens
        ]
        return {"content": content}

    def _logprob(self, token_id: int, logprob: float) -> _Json:
        return {
            "token": self._vocabulary.label_of(token_id),
            "logprob": logprob,
            "bytes": list(self._vocabulary.bytes_of(token_id)),
        }


def _choice(content_key: str, content: Any, logprobs: _Json | None, delta: Delta) -> _Json:
    reason, matched = delta.finish or (None, None)
    return {
        "index": 0,
        content_key: content,
        "logprobs": logprobs,
        "finish_reason": reason,
        "matched_stop": matched,
    }


def _usage(delta: Delta) -> _Json:
    return {
        "prompt_tokens": delta.prompt_tokens,
        "completion_tokens": delta.completion_tokens,
        "total_tokens": delta.prompt_tokens + delta.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": delta.route.cached_tokens},
    }
