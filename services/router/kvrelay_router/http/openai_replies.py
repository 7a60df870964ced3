"""The replies of `/v1/completions` and `/v1/chat/completions`."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvrelay.text.reply.parts import CallPart
from kvrelay_router.answer import Delta
from kvrelay_router.float_rows import as_vector
from kvrelay_router.http.events import EventTemplate
from kvrelay_router.http.json_array import JsonArray
from kvrelay_router.request import GenerationRequest, count_answers
from kvrelay_router.served_model import ServedModel

_Json = dict[str, Any]
_PlainChoice = Callable[[Any, Delta], _Json]  # given what stands for the delta's text


class UsageEvents(NamedTuple):
    """Where a stream reports usage."""

    at_end: bool
    in_every_event: bool


class _Usage:
    """Of all the answers. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self._prompt_tokens = self.completion_tokens = self._cached_tokens = 0
        self._cached_by_answer: dict[int, int] = {}

    def add(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.tokens)
        if delta.choice == 0:
            if delta.prompt:
                self._prompt_tokens += delta.prompt_tokens
            cached = delta.route.cached_tokens
            self._cached_tokens += cached - self._cached_by_answer.get(delta.answer_index, 0)
            self._cached_by_answer[delta.answer_index] = cached

    def so_far(self) -> _Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self._prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class _Envelope:
    """What surrounds the choices, in both APIs."""

    def __init__(
        self, requests: Sequence[GenerationRequest], model_name: str, usage_events: UsageEvents
    ) -> None:
        self._head = {"id": requests[0].id, "created": int(time.time()), "model": model_name}
        self._usage_events = usage_events
        self._usage = _Usage()
        self._unfinished = count_answers(requests)
        self._templates: dict[int, EventTemplate] = {}  # by the answer's index

    def whole(self, kind: str, choices: list[_Json], answers: Sequence[Delta]) -> _Json:
        for answer in answers:
            self._usage.add(answer)
        metadata = {"weight_version": answers[0].route.weight_version}
        for choice, answer in zip(choices, answers, strict=True):
            choice.update(_hidden_states(answer))
        return {**self._around(kind, choices, self._usage.so_far()), "metadata": metadata}

    def events(self, kind: str, choices: list[_Json], delta: Delta) -> list[_Json]:
        self._usage.add(delta)
        usage = self._usage.so_far() if self._usage_events.in_every_event else None
        events = [self._around(kind, [choice], usage) for choice in choices]
        if delta.finish:
            self._unfinished -= 1
            if self._usage_events.at_end and not self._unfinished:
                events.append(self._around(kind, [], self._usage.so_far()))
        return events

    def plain_event(self, kind: str, choice: _PlainChoice, delta: Delta) -> bytes | None:
        if self._usage_events.in_every_event:
            return None
        self._usage.completion_tokens += len(delta.tokens)  # its last delta brings the rest
        template = self._templates.get(delta.answer_index)
        if template is None:
            template = self._templates[delta.answer_index] = self._template(kind, choice, delta)
        return template.fill(delta.text)

    def _template(self, kind: str, choice: _PlainChoice, delta: Delta) -> EventTemplate:
        return EventTemplate(lambda text: self._around(kind, [choice(text, delta)], None))

    def _around(self, kind: str, choices: list[_Json], usage: _Json | None) -> _Json:
        return {**self._head, "object": kind, "choices": choices, "usage": usage}


class CompletionReply:
    def __init__(
        self, requests: Sequence[GenerationRequest], model: ServedModel, usage_events: UsageEvents
    ) -> None:
        self._envelope = _Envelope(requests, model.name_in_reply(requests[0].model), usage_events)
        self._vocabulary = model.tokenizer_for("/v1/completions").vocabulary

    def events(self, delta: Delta) -> list[_Json]:
        choices = [self._choice(delta)]
        if states := _hidden_states(delta):  # as in SGLang, in an event after the finish
            choices.append(_choice("text", "", None, delta._replace(finish=None)) | states)
        return self._envelope.events("text_completion", choices, delta)

    def plain_event(self, delta: Delta) -> bytes | None:
        return self._envelope.plain_event("text_completion", _plain_completion, delta)

    def whole(self, answers: Sequence[Delta]) -> _Json:
        return self._envelope.whole("text_completion", list(map(self._choice, answers)), answers)

    def _choice(self, delta: Delta) -> _Json:
        echoed = delta.prompt.echo.text if delta.prompt and delta.prompt.echo else ""
        logprobs = self._logprobs(delta) if delta.request.logprobs else None
        return _choice("text", echoed + delta.text, logprobs, delta)

    def _logprobs(self, delta: Delta) -> _Json:
        label_of = self._vocabulary.label_of
        labels, logprobs, top_logprobs = JsonArray(), JsonArray(), JsonArray()
        tokens, offsets = delta.tokens, delta.text_offsets
        if delta.prompt and delta.prompt.echo:
            labels.append(label_of(delta.prompt.token_ids[0]))
            logprobs.append(None)
            top_logprobs.append(None)
            tokens, offsets = delta.prompt.scores + tokens, delta.prompt.echo.text_offsets + offsets
        for token in tokens:
            labels.append(label_of(token.id))
            logprobs.append(token.logprob)
            # OpenAI always lists the chosen token. Of two tokens spelled alike, the likelier stays.
            by_label: dict[str, float] = {}
            for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
                by_label.setdefault(label_of(token_id), logprob)
            top_logprobs.append(by_label)
        return {
            "tokens": labels.encoded(),
            "token_logprobs": logprobs.encoded(),
            "top_logprobs": top_logprobs.encoded(),
            "text_offset": offsets,
        }


class ChatReply:
    def __init__(
        self, requests: Sequence[GenerationRequest], model: ServedModel, usage_events: UsageEvents
    ) -> None:
        self._envelope = _Envelope(requests, model.name_in_reply(requests[0].model), usage_events)
        self._vocabulary = model.tokenizer_for("messages").vocabulary

    def events(self, delta: Delta) -> list[_Json]:
        calls = [{"index": part.position, **_call(part)} for part in delta.calls]
        choices = [_choice("delta", _message_fields(delta, calls), self._logprobs(delta), delta)]
        if delta.prompt:
            # OpenAI opens with the role alone, and some clients skip that event's content.
            opening = {"role": "assistant", "content": ""}
            choices.insert(0, _choice("delta", opening, None, delta._replace(finish=None)))
        if states := _hidden_states(delta):
            choices.append(_choice("delta", states, None, delta._replace(finish=None)))
        return self._envelope.events("chat.completion.chunk", choices, delta)

    def plain_event(self, delta: Delta) -> bytes | None:
        return self._envelope.plain_event("chat.completion.chunk", _plain_chat, delta)

    def whole(self, answers: Sequence[Delta]) -> _Json:
        return self._envelope.whole("chat.completion", list(map(self._message, answers)), answers)

    def _message(self, answer: Delta) -> _Json:
        message = {"role": "assistant", **_message_fields(answer, list(map(_call, answer.calls)))}
        return _choice("message", message, self._logprobs(answer), answer)

    def _logprobs(self, delta: Delta) -> _Json | None:
        if not delta.request.logprobs:
            return None
        content = JsonArray()
        for token in delta.tokens:
            alternatives = [self._logprob(*top) for top in token.top_logprobs]
            content.append({**self._logprob(token.id, token.logprob), "top_logprobs": alternatives})
        return {"content": content.encoded()}

    def _logprob(self, token_id: int, logprob: float) -> _Json:
        return {
            "token": self._vocabulary.label_of(token_id),
            "logprob": logprob,
            "bytes": list(self._vocabulary.bytes_of(token_id)),
        }


def _plain_completion(text: Any, delta: Delta) -> _Json:
    return _choice("text", text, None, delta)


def _plain_chat(text: Any, delta: Delta) -> _Json:
    return _choice("delta", {"content": text}, None, delta)


def _hidden_states(delta: Delta) -> _Json:
    return {"hidden_states": as_vector(delta.hidden_states[-1])} if delta.hidden_states else {}


def _message_fields(delta: Delta, calls: list[_Json]) -> _Json:
    fields: _Json = {"content": delta.text or (None if calls else "")}
    if delta.reasoning:
        fields["reasoning_content"] = delta.reasoning
    if calls:
        fields["tool_calls"] = calls
    return fields


def _call(part: CallPart) -> _Json:
    """Clients append every string of a later part to the first, so it repeats nothing."""
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}


def _choice(content_key: str, content: Any, logprobs: _Json | None, delta: Delta) -> _Json:
    reason, matched = delta.finish or (None, None)
    return {
        "index": delta.answer_index,
        content_key: content,
        "logprobs": logprobs,
        "finish_reason": reason,
        "matched_stop": matched,
    }
