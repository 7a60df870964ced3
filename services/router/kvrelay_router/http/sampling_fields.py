"""The sampling options that SGLang's and OpenAI's routes spell alike."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from kvrelay_router.http.body import Fields, Items, TokenIds


class SamplingFields(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "custom_params": ({},),
        "stop_regex": ([],),
        "no_stop_trim": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
    }

    temperature: float | None = Field(None, description="0 is greedy. Default: 1.")
    top_k: int | None = Field(None, description="Default, 0 or -1: every token.")
    top_p: float | None = Field(None, description="Above 0, at most 1. Default: 1.")
    min_p: float | None = Field(None, description="From 0 to 1. Default: 0.")
    stop: str | Items[str] | None = Field(None, description="Left out of the answer's text.")
    stop_token_ids: TokenIds | None = Field(None, description="Left out of the answer's text.")
    ignore_eos: bool | None = Field(None, description="Carry on past end-of-sequence tokens.")

    def sampling_options(self) -> dict[str, Any]:
        """As keyword arguments of `GenerationRequest`."""
        stop = self.stop or []
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "stop": [stop] if isinstance(stop, str) else stop,
            "stop_token_ids": self.stop_token_ids or [],
            "ignore_eos": bool(self.ignore_eos),
        }
