"""The sampling options that SGLang's and OpenAI's routes spell alike."""

from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model, field_validator

from kvrelay.core.sampling_params import SAMPLING_OPTIONS, SamplingOption
from kvrelay_router.core import constraints
from kvrelay_router.core.constraints import Constraint
from kvrelay_router.core.field_checks import check_size
from kvrelay_router.core.request import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_N,
    MAX_STOP_PATTERNS,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKEN_IDS,
    sampling_overrides,
)
from kvrelay_router.core.truncation import ALL_THAT_FIT, Side, Truncation
from kvrelay_router.entrypoints.http.fields import Fields, Items, TokenIds, limited


def _http_field(option: SamplingOption) -> Any:
    default = f"the model's, or {option.default:g}" if option.from_model else f"{option.default:g}"
    field = limited(f"{option.help} Default: {default}.", option.low, option.high)
    return option.type | None, field


if TYPE_CHECKING:  # a class that is made at run time cannot be a base for mypy
    _OptionFields = Fields
else:
    _OptionFields = create_model(
        "OptionFields",
        __base__=Fields,
        **{name: _http_field(option) for name, option in SAMPLING_OPTIONS.items()},
    )


class SamplingFields(_OptionFields):
    n: int | None = limited("Answers to each prompt. Default: 1.", 1, MAX_N)
    logit_bias: dict[int, float] | None = limited(
        "By token id; -100 to 100.",
        maxProperties=MAX_BIASED_TOKENS,
        propertyNames={"pattern": "^[0-9]+$"},
    )
    allowed_token_ids: TokenIds | None = limited(
        "Only these are sampled.", minItems=1, maxItems=MAX_ALLOWED_TOKENS
    )
    bad_words: Items[str] | None = limited(
        "A word's last token is not sampled after the rest of it.", maxItems=MAX_BAD_WORDS
    )
    custom_params: dict[str, Any] | None = Field(None, description="For custom_logit_processor.")
    stop: str | Items[str] | None = limited(
        "Left out of the answer's text.", maxItems=MAX_STOP_STRINGS
    )
    stop_regex: str | Items[str] | None = limited(
        "The token that completes a match ends the answer.", maxItems=MAX_STOP_PATTERNS
    )
    stop_token_ids: TokenIds | None = limited(
        "Left out of the answer's text.", maxItems=MAX_STOP_TOKEN_IDS
    )
    ignore_eos: bool | None = Field(None, description="Carry on past end-of-sequence tokens.")
    no_stop_trim: bool | None = Field(None, description="Keep the stop in the answer's text.")
    skip_special_tokens: bool | None = Field(None, description="Default: true.")
    spaces_between_special_tokens: bool | None = Field(
        None, description="A space between two special tokens in a row, if they are not skipped."
    )
    json_schema: str | dict[str, Any] | None = Field(None, description="The answer must match it.")
    regex: str | None = Field(None, description="The whole answer must match it.")
    ebnf: str | None = Field(None, description="A GBNF grammar that the answer must match.")
    choices: Items[str] | None = limited(
        "The answer must be one of these.", minItems=1, maxItems=constraints.MAX_CHOICES
    )
    truncate_prompt_tokens: int | None = limited(
        "Cut a longer prompt to this many tokens. -1 keeps all that fit.", ALL_THAT_FIT
    )
    truncation_side: Side | None = Field(None, description="The end that is cut. Default: left.")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bound_before_checking_entries(cls, biases: Any) -> Any:
        if isinstance(biases, dict):
            check_size("logit_bias", biases, MAX_BIASED_TOKENS, "tokens")
        return biases

    def generation_options(self, seed: int | None, processor: str | None) -> dict[str, Any]:
        """As keyword arguments of `InferenceRequest`."""
        sent = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        kept, side = self.truncate_prompt_tokens, self.truncation_side or "left"
        return {
            "n": 1 if self.n is None else self.n,
            "sampling": sampling_overrides(
                {name: value for name, value in sent.items() if value is not None},
                seed=seed,
                logit_bias=self.logit_bias or {},
                processor=constraints.processor_call(
                    "custom_logit_processor", processor, "custom_params", self.custom_params
                ),
            ),
            "allowed_token_ids": self.allowed_token_ids,
            "bad_words": self.bad_words or [],
            "truncation": None if kept is None else Truncation(kept, side),
            "stop": _listed(self.stop),
            "stop_regex": _listed(self.stop_regex),
            "stop_token_ids": self.stop_token_ids or [],
            "ignore_eos": bool(self.ignore_eos),
            "keep_stop": bool(self.no_stop_trim),
            "keep_special_tokens": self.skip_special_tokens is False,
            "spaces_between_special_tokens": bool(self.spaces_between_special_tokens),
            "constraint": constraints.only_constraint(self.to_constraints()),
        }

    def to_constraints(self) -> list[Constraint]:
        """Every one that is set, for `only_constraint`."""
        found = []
        if self.json_schema is not None and self.json_schema != "":  # {} allows any JSON
            found.append(constraints.schema_constraint("json_schema", self.json_schema))
        if self.regex:
            found.append(constraints.regex_constraint("regex", self.regex))
        if self.ebnf:
            found.append(constraints.ebnf_constraint("ebnf", self.ebnf))
        if self.choices is not None:
            found.append(constraints.choices_constraint("choices", self.choices))
        return found


def _listed(given: str | list[str] | None) -> list[str]:
    strings = [given] if isinstance(given, str) else given or []
    return [each for each in strings if each]  # forms send an empty one for none
