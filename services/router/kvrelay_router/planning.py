"""Fits tokenized requests to the model, and words them for the cluster."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.sampling.params import Grammar, Penalties, SamplingParams, ScoringParams
from kvrelay.text.reply.plan import ReplyPlan
from kvrelay_router.cluster import Limits, ScoreRequest, TokenRequest
from kvrelay_router.field_checks import check_range, check_token_ids, invalid
from kvrelay_router.options import LogprobOptions, Sampling
from kvrelay_router.request import (
    GenerationRequest,
    describe_length_limit,
    longest_sequence,
    new_request_id,
)
from kvrelay_router.sampling_defaults import with_defaults

MAX_BATCH_TOKENS = 1_000_000  # beside one sequence of the longest length
MAX_LOGPROB_ENTRIES = 2_000_000

# Dividing logits by less than this would overflow float32, and is greedy in all but name.
_GREEDY_BELOW = 1e-5
# Keeps only the likeliest token, as any smaller top_p does, and is not 0 in float32.
_SMALLEST_TOP_P = 1e-9


@dataclass(frozen=True, slots=True)
class Plan:
    """The cluster's work for one prompt: `score` first, and then each choice."""

    request: GenerationRequest
    first_choice: TokenRequest
    score: ScoreRequest | None
    scored_from: int  # the caller wants the logprobs of `prompt[scored_from:]`
    reply: ReplyPlan | None  # for a chat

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
    """Plans the prompts of one call, which share the limits on tokens and logprobs."""

    def __init__(
        self, limits: Limits, eos_ids: frozenset[int], defaults: Sampling, answers: int
    ) -> None:
        self._limits = limits
        self._eos_ids = eos_ids
        self._defaults = defaults
        self._entries_per_answer = MAX_LOGPROB_ENTRIES // answers
        self._prompt_tokens = 0
        self._entries = 0

    def plan(
        self, request: GenerationRequest, token_ids: Sequence[int], reply: ReplyPlan | None
    ) -> Plan:
        logprobs = request.logprobs or LogprobOptions()
        scored_from = logprobs.prompt_start or len(token_ids)
        scored = max(len(token_ids) - scored_from, 0)
        length = self._fit_answer(request, len(token_ids), scored)
        self._check_against_vocabulary(request, token_ids, logprobs)
        if scored_from > len(token_ids) + 1:
            raise invalid(
                request.names.prompt_start, f"is beyond the prompt's {len(token_ids)} tokens"
            )
        self._count(request, len(token_ids), scored + length)

        prompt, salt = list(token_ids), request.cache_salt or ""
        score = None
        if scored:
            scoring = ScoringParams(scored_from, logprobs.top, tuple(logprobs.token_ids))
            score = ScoreRequest(request.id, prompt, scoring, salt)
        elif length == 0 and len(prompt) > 1:  # callers do this to put a prompt in the cache
            score = ScoreRequest(request.id, prompt, ScoringParams(len(prompt) - 1), salt)
        family = new_request_id() if request.n > 1 else None
        sampling = self._sampling(
            request, length, logprobs, reply.grammar if reply else request.grammar
        )
        first_choice = TokenRequest(request.id, prompt, sampling, salt, family)
        return Plan(request, first_choice, score, scored_from, reply)

    def _fit_answer(self, request: GenerationRequest, prompt_tokens: int, scored: int) -> int:
        names, length, limit = request.names, request.length, describe_length_limit(self._limits)
        if prompt_tokens == 0:
            raise invalid(names.prompt, "must hold at least one token")
        room = longest_sequence(self._limits) - prompt_tokens
        if room < 0 and length.most == 0:
            raise invalid(names.prompt, f"has {prompt_tokens} tokens, and must fit {limit}")
        if room < 1 and length.most != 0:
            raise invalid(
                names.prompt,
                f"has {prompt_tokens} tokens, which leaves no room for an answer in {limit}",
            )
        most = length.most
        if most is None:
            most = length.default_most or room
            if request.logprobs:
                positions = self._entries_per_answer // request.logprobs.entries_per_position
                most = min(most, positions - scored)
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

    def _check_against_vocabulary(
        self, request: GenerationRequest, prompt: Sequence[int], logprobs: LogprobOptions
    ) -> None:
        names, size = request.names, self._limits.vocab_size
        check_token_ids(names.prompt, prompt, size)
        check_token_ids("stop_token_ids", request.stops.token_ids, size)
        check_token_ids("logit_bias", request.sampling.logit_bias, size)
        check_token_ids(names.logprob_token_ids, logprobs.token_ids, size)
        check_range(names.top_logprobs, logprobs.top, 0, size)

    def _count(self, request: GenerationRequest, prompt_tokens: int, positions: int) -> None:
        # An echo is repeated in every choice.
        self._prompt_tokens += prompt_tokens * (request.n if request.text.echo else 1)
        most_tokens = MAX_BATCH_TOKENS + longest_sequence(self._limits)
        if self._prompt_tokens > most_tokens:
            raise invalid(request.names.prompt, f"may hold at most {most_tokens} tokens in all")
        if request.logprobs:
            self._entries += request.n * positions * request.logprobs.entries_per_position
            if self._entries > MAX_LOGPROB_ENTRIES:
                raise invalid(
                    request.names.logprobs,
                    f"may ask for at most {MAX_LOGPROB_ENTRIES} logprobs in all: ask for fewer "
                    "answers, tokens or alternatives",
                )

    def _sampling(
        self,
        request: GenerationRequest,
        length: int,
        logprobs: LogprobOptions,
        grammar: Grammar | None,
    ) -> SamplingParams:
        asked, stops = with_defaults(request.sampling, self._defaults), request.stops
        temperature = 1.0 if asked.temperature is None else asked.temperature
        top_k = asked.top_k or 0
        penalties = Penalties(
            asked.frequency_penalty or 0.0,
            asked.presence_penalty or 0.0,
            asked.repetition_penalty or 1.0,
        )
        # Nothing but an end-of-sequence token may follow a complete grammar.
        eos_ids = () if stops.ignore_eos and not grammar else self._eos_ids
        return SamplingParams(
            max_new_tokens=length,
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < self._limits.vocab_size else 0,
            top_p=max(asked.top_p or 1.0, _SMALLEST_TOP_P),
            min_p=asked.min_p or 0.0,
            seed=secrets.randbits(64) if asked.seed is None else asked.seed % 2**64,
            stop_token_ids=frozenset(stops.token_ids).union(eos_ids),
            top_logprobs=logprobs.top,
            logprob_token_ids=tuple(logprobs.token_ids),
            min_new_tokens=request.length.least,
            logit_bias=tuple(sorted(asked.logit_bias.items())),
            penalties=None if penalties == Penalties() else penalties,
            processor=asked.processor,
            grammar=grammar,
        )
