"""Fits tokenized requests to the model, and words them for the cluster."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.media.layout import MediaLayout
from kvrelay.sampling.params import Grammar, ProcessorCall, SamplingParams, ScoringParams
from kvrelay.text.reply.plan import ReplyPlan
from kvrelay_router.cluster import Limits, ScoreRequest, Terms, TokenRequest
from kvrelay_router.field_checks import check_range, check_token_ids, invalid
from kvrelay_router.float_rows import InputEmbeds
from kvrelay_router.options import LogprobOptions, Sampling
from kvrelay_router.request import (
    GenerationRequest,
    describe_length_limit,
    longest_sequence,
    new_request_id,
)
from kvrelay_router.terms import salt_of
from kvrelay_router.worker_sampling import sampling_params

MAX_BATCH_TOKENS = 1_000_000  # beside one sequence of the longest length
MAX_LOGPROB_ENTRIES = 2_000_000
MAX_HIDDEN_VALUES = 2**24

_PLAIN_TERMS = Terms()
_NO_MEDIA = MediaLayout()


@dataclass(frozen=True, slots=True)
class Plan:
    """The cluster's work for one prompt: `trials` and `score` first, and then each choice."""

    request: GenerationRequest
    first_choice: TokenRequest
    score: ScoreRequest | None
    scored_from: int  # the caller wants the logprobs of `prompt[scored_from:]`
    reply: ReplyPlan | None  # for a chat
    # One token each, to check a grammar or processor that no choice will use. Only workers can.
    trials: Sequence[TokenRequest] = ()

    @property
    def prompt(self) -> list[int]:
        return self.first_choice.prompt

    @property
    def generates(self) -> bool:
        return self.first_choice.sampling.max_new_tokens > 0

    @property
    def grammar_fields(self) -> list[str]:
        """What to blame if a worker cannot compile the grammar, which may join two fields."""
        constraint = self.request.constraint
        own = [constraint.field] if constraint else []
        if not (self.reply and self.reply.grammar):
            return own
        shape = self.reply.shape
        if not shape.has_constrained_content:
            return ["tools"]
        return [*own, "tools"] if any(tool.strict for tool in shape.tool_use.shown) else own

    def choice(self, number: int) -> TokenRequest:
        first = self.first_choice
        if number == 0:
            return first
        # Hashed, since with seed + number the choices of neighbouring seeds would coincide.
        digest = hashlib.blake2b(b"%d %d" % (first.sampling.seed, number), digest_size=8).digest()
        return replace(first, sampling=replace(first.sampling, seed=int.from_bytes(digest)))


class Planner:
    """Plans the prompts of one call, which share the limits on tokens, logprobs and states."""

    def __init__(
        self, limits: Limits, eos_ids: frozenset[int], defaults: Sampling, answers: int
    ) -> None:
        self._limits = limits
        self._eos_ids = frozenset(each for each in eos_ids if each < limits.vocab_size)
        self._defaults = defaults
        self._answers = answers
        self._most_states = MAX_HIDDEN_VALUES // max(limits.hidden_size, 1)
        self._prompt_tokens = self._entries = self._states = 0
        self._tried: set[tuple[Grammar | None, ProcessorCall | None]] = {(None, None)}

    def plan(
        self,
        request: GenerationRequest,
        token_ids: Sequence[int],
        reply: ReplyPlan | None,
        terms: Terms = _PLAIN_TERMS,
    ) -> Plan:
        logprobs = request.logprobs or LogprobOptions()
        scored_from = logprobs.prompt_start or len(token_ids)
        start = 1 if request.hidden_states == "all" else scored_from
        scored = max(len(token_ids) - start, 0)
        length = self._fit_answer(request, len(token_ids), scored, layout_of(terms))
        self._check_against_model(request, token_ids, logprobs)
        if scored_from > len(token_ids) + 1:
            raise invalid(
                request.names.prompt_start, f"is beyond the prompt's {len(token_ids)} tokens"
            )
        self._count(request, len(token_ids), scored + length)

        prompt, salt = list(token_ids), salt_of(request)
        grammar = reply.grammar if reply else request.grammar
        sampling = sampling_params(
            request, length, grammar, self._defaults, self._eos_ids, self._limits.vocab_size
        )
        scoring = None
        if scored:
            scoring = ScoringParams(
                start,
                sampling.top_logprobs,
                sampling.logprob_token_ids,
                sampling.logprob_scale,
                hidden_states=request.hidden_states == "all",
            )
        elif length == 0 and len(prompt) > 1:  # callers do this to put a prompt in the cache
            scoring = ScoringParams(len(prompt) - 1)
        score = ScoreRequest(request.id, prompt, scoring, salt, terms) if scoring else None
        family = new_request_id() if request.n > 1 else None
        first_choice = TokenRequest(request.id, prompt, sampling, salt, family, terms)
        trials = self._trials(request, first_choice, reply)
        return Plan(request, first_choice, score, scored_from, reply, trials)

    def _fit_answer(
        self, request: GenerationRequest, prompt_tokens: int, scored: int, layout: MediaLayout
    ) -> int:
        names, length = request.names, request.length
        limit = describe_length_limit(self._limits, layout.lead)
        if prompt_tokens == 0:
            raise invalid(names.prompt, "must hold at least one token")
        room = longest_sequence(self._limits) - layout.lead - prompt_tokens
        # The prompt's last hidden state comes with a token, even if that is then dropped.
        samples = length.most != 0 or request.hidden_states
        if room < 0 and not samples:
            raise invalid(names.prompt, f"has {prompt_tokens} tokens, and must fit {limit}")
        if room < 1 and samples:
            raise invalid(
                names.prompt,
                f"has {prompt_tokens} tokens, which leaves no room for an answer in {limit}",
            )
        most = length.most
        if most is None and layout.placed_stop > layout.lead + prompt_tokens:
            most = layout.placed_stop - layout.lead - prompt_tokens  # the image that it is to make
        if most is None:
            # A video's clock may have taken more positions than tokens.
            positions = self._limits.context_length - layout.position(layout.lead + prompt_tokens)
            most = min(length.default_most or room, positions)
            if logprobs := request.logprobs:
                positions = MAX_LOGPROB_ENTRIES // self._answers // logprobs.entries_per_position
                most = min(most, positions - scored)
            if request.hidden_states in ("output", "all"):
                most = min(most, self._most_states // self._answers - scored)
            most = min(max(most, length.least, 1), room)
        elif most > room:
            raise invalid(
                names.max_new_tokens,
                f"must be at most {room}: the prompt has {prompt_tokens} tokens, and with its "
                f"answer must fit {limit}",
            )
        if length.least > most:
            raise invalid(names.min_new_tokens, f"must be at most the answer's length of {most}")
        return most

    def _check_against_model(
        self, request: GenerationRequest, prompt: Sequence[int], logprobs: LogprobOptions
    ) -> None:
        names, size, width = request.names, self._limits.vocab_size, self._limits.hidden_size
        if isinstance(request.prompt, InputEmbeds) and request.prompt.width != width:
            raise invalid(
                names.prompt, f"must have rows of {width} numbers, not {request.prompt.width}"
            )
        check_token_ids(names.prompt, prompt, self._limits.prompt_vocab_size)
        check_token_ids("stop_token_ids", request.stops.token_ids, size)
        check_token_ids("logit_bias", request.sampling.logit_bias, size)
        check_token_ids(names.logprob_token_ids, logprobs.token_ids, size)
        check_range(names.top_logprobs, logprobs.top, 0, size)

    def _count(self, request: GenerationRequest, prompt_tokens: int, positions: int) -> None:
        # An echo is repeated in every choice.
        self._prompt_tokens += prompt_tokens * (request.n if request.text.echo else 1)
        check_batch_tokens(request.names.prompt, self._prompt_tokens, self._limits)
        if request.logprobs:
            self._entries += request.n * positions * request.logprobs.entries_per_position
            if self._entries > MAX_LOGPROB_ENTRIES:
                raise invalid(
                    request.names.logprobs,
                    f"may ask for at most {MAX_LOGPROB_ENTRIES} logprobs in all: ask for fewer "
                    "answers, tokens or alternatives",
                )
        if request.hidden_states:
            self._states += request.n * (1 if request.hidden_states == "last" else positions)
            if self._states > self._most_states:
                raise invalid(
                    request.names.hidden_states,
                    f"may ask for at most {self._most_states} states in all ({MAX_HIDDEN_VALUES} "
                    "numbers): ask for fewer answers or tokens",
                )

    def _trials(
        self, request: GenerationRequest, choice: TokenRequest, reply: ReplyPlan | None
    ) -> list[TokenRequest]:
        unused: list[tuple[Grammar | None, ProcessorCall | None]] = []
        if reply and not reply.shape.has_constrained_content:
            unused.append((request.grammar, None))
        if choice.sampling.max_new_tokens == 0:
            unused.append((choice.sampling.grammar, choice.sampling.processor))
        untried = [each for each in unused if each not in self._tried]
        self._tried.update(untried)
        return [
            TokenRequest(
                choice.id,
                choice.prompt[:1],
                SamplingParams(1, stop_token_ids=self._eos_ids, grammar=grammar, processor=call),
                choice.cache_salt,
                terms=replace(choice.terms, input_embeds=b"", media=None),
            )
            for grammar, call in untried
        ]


def layout_of(terms: Terms) -> MediaLayout:
    return terms.media.layout if terms.media else _NO_MEDIA


def check_batch_tokens(field: str, tokens: int, limits: Limits) -> None:
    most = MAX_BATCH_TOKENS + longest_sequence(limits)
    if tokens > most:
        raise invalid(field, f"may hold at most {most} tokens in all")
