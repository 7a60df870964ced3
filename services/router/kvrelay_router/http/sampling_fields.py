"""The sampling options that SGLang's and OpenAI's routes spell alike."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, field_validator

from kvrelay_router import constraints
from kvrelay_router.constraints import Constraint
from kvrelay_router.field_checks import check_size
from kvrelay_router.http.body import Fields, Items, TokenIds
from kvrelay_router.options import MAX_BIASED_TOKENS, Sampling, Stops, TextOptions


class SamplingFields(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"stop_regex": ([],)}

    n: int | None = Field(None, description="Answers to each prompt. Default: 1.")
    temperature: float | None = Field(None, description="0 is greedy. Default: the model's, or 1.")
    top_k: int | None = Field(None, description="0 or -1: every token.")
    top_p: float | None = Field(None, description="Above 0, at most 1.")
    min_p: float | None = Field(None, description="From 0 to 1.")
    frequency_penalty: float | None = Field(None, description="From -2 to 2.")
    presence_penalty: float | None = Field(None, description="From -2 to 2.")
    repetition_penalty: float | None = Field(None, description="1 is none.")
    logit_bias: dict[int, float] | None = Field(None, description="By token id; -100 to 100.")
    custom_params: dict[str, Any] | None = Field(None, description="For custom_logit_processor.")
    stop: str | Items[str] | None = Field(None, description="Left out of the answer's text.")
    stop_token_ids: TokenIds | None = Field(None, description="Left out of the answer's text.")
    ignore_eos: bool | None = Field(None, description="Carry on past end-of-sequence tokens.")
    no_stop_trim: bool | None = Field(None, description="Keep the stop in the answer's text.")
    skip_special_tokens: bool | None = Field(None, description="Default: true.")
    spaces_between_special_tokens: bool | None = Field(
        None, description="A space between two special tokens in a row, if they are not skipped."
    )
    json_schema: str | dict[str, Any] | None = Field(None, description="The answer must match it.")
    regex: str | None = Field(None, description="The whole answer must match it.")
    ebnf: str | None = Field(None, description="A GBNF grammar that the answer must match.")
    choices: Items[str] | None = Field(None, description="The answer must be one of these.")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bound_before_checking_entries(cls, biases: Any) -> Any:
        if isinstance(biases, dict):
            check_size("logit_bias", biases, MAX_BIASED_TOKENS, "tokens")
        return biases

    def answers_per_prompt(self) -> int:
        return 1 if self.n is None else self.n

    def to_sampling(self, seed: int | None, processor: str | None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=seed,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias or {},
            processor=constraints.processor_call(
                "custom_logit_processor", processor, "custom_params", self.custom_params
            ),
        )

    def to_stops(self) -> Stops:
        stop = self.stop or []
        return Stops(
            strings=[stop] if isinstance(stop, str) else stop,
            token_ids=self.stop_token_ids or [],
            ignore_eos=bool(self.ignore_eos),
        )

    def to_text_options(self) -> TextOptions:
        return TextOptions(
            keep_special_tokens=self.skip_special_tokens is False,
            spaces_between_special_tokens=bool(self.spaces_between_special_tokens),
            keep_stop=bool(self.no_stop_trim),
        )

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
