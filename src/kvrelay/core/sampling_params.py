"""What a request asks of the sampler, and what it gets back. Shared with the router.

Each numeric sampling option is declared once, with `option`, in `SamplingParams`. Its HTTP field,
range check and default, its proto conversions and the client's keyword all follow from that.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NamedTuple, cast

# With free whitespace nothing between two keys is forced, and a weak model can emit it for ever.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

FinishReason = Literal["stop", "length"]
Logprobs = Iterable[tuple[int, float]]  # (token id, logprob)


class SamplingOption(NamedTuple):
    """The declaration of a field of `SamplingParams` that every API accepts under its name."""

    type: type[float]  # or int
    default: float  # for a request that leaves it out
    help: str
    low: float
    high: float
    from_model: bool  # the model's generation_config.json may change the default


def option(
    default: float,
    *,
    low: float,
    high: float,
    help: str,
    from_model: bool = False,
    request_default: float | None = None,
) -> Any:
    """`request_default` is for callers of the APIs, if theirs is not the dataclass's default."""
    declaration = {
        "default": default if request_default is None else request_default,
        "help": help,
        "low": low,
        "high": high,
        "from_model": from_model,
    }
    return field(default=default, metadata=declaration)


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the whole output must match. Once it is complete, an EOS token ends the answer."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]  # ebnf is GBNF; lark is llguidance's
    text: str


@dataclass(frozen=True, slots=True)
class ProcessorCall:
    """A function registered with --logit-processor."""

    name: str
    parameters: str = "{}"  # a JSON object


@dataclass(frozen=True, slots=True)
class LogprobScale:
    """Report logprobs of the distribution after this temperature, and then this top-p."""

    temperature: float = 1.0  # above 0
    top_p: float = 1.0  # tokens outside it get -inf


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Already validated. Logits pass through the bias, penalties, processor, bans,
    `min_new_tokens` and grammar, and then temperature, top-k, top-p and min-p, in that order."""

    max_new_tokens: int
    _: KW_ONLY

    temperature: float = option(
        0.0, low=0, high=1000, request_default=1.0, from_model=True, help="0 is greedy."
    )
    top_k: int = option(
        0,
        low=-1,  # the router sends 0 for it
        high=2**31 - 1,
        from_model=True,
        help="Keeps the k likeliest tokens. 0 or -1 keeps every token.",
    )
    top_p: float = option(
        1.0,
        low=0,
        high=1,
        from_model=True,
        help="Keeps the fewest likeliest tokens that hold this much probability.",
    )
    min_p: float = option(
        0.0,
        low=0,
        high=1,
        from_model=True,
        help="Drops tokens less likely than this share of the likeliest.",
    )
    frequency_penalty: float = option(
        0.0, low=-2, high=2, help="Subtracted from a token's logit each time it is in the answer."
    )
    presence_penalty: float = option(
        0.0, low=-2, high=2, help="Subtracted once from the logit of a token in the answer."
    )
    repetition_penalty: float = option(
        1.0,
        low=0.01,
        high=100,
        from_model=True,
        help="Above 1, makes the tokens of the prompt and the answer less likely.",
    )

    seed: int = 0  # unsigned, 64 bits
    stop_token_ids: frozenset[int] = frozenset()  # with the model's EOS ids, unless ignored
    top_logprobs: int = 0
    logprob_token_ids: tuple[int, ...] = ()  # tokens whose logprobs to report at every position
    min_new_tokens: int = 0  # no stop token is sampled before the output has this many
    logit_bias: tuple[tuple[int, float], ...] = ()  # each id at most once
    allowed_token_ids: tuple[int, ...] = ()  # empty allows every token
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not hold
    processor: ProcessorCall | None = None
    grammar: Grammar | None = None
    logprob_scale: LogprobScale | None = None
    hidden_states: bool = False

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def has_bans(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)


SAMPLING_OPTIONS: Mapping[str, SamplingOption] = {
    each.name: SamplingOption(cast(Any, each.type), **each.metadata)
    for each in fields(SamplingParams)
    if each.metadata
}


@dataclass(frozen=True, slots=True)
class ScoringParams:
    """Asks for the logprobs of a prompt's own tokens."""

    start: int = 1  # the first position to score; position 0 has no logprob
    top_logprobs: int = 0
    logprob_token_ids: tuple[int, ...] = ()
    logprob_scale: LogprobScale | None = None
    hidden_states: bool = False
    ends_with_placeholder: bool = False  # the last token only marks the position after the prompt


class SampledToken(NamedTuple):
    """Logprobs are those of the model's own distribution, unless a `LogprobScale` was given."""

    id: int
    logprob: float
    top_logprobs: Logprobs = ()  # likeliest first
    asked_logprobs: Logprobs = ()  # of `logprob_token_ids`, in their order
    # If asked for: the final, normed hidden state of the row before this token, as float32.
    hidden_state: bytes = b""
