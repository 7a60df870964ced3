"""Granite 3: a Llama with four multipliers."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.dense.llama import llama


def granite(config: ConfigFields) -> DecoderSpec:
    return replace(
        llama(config),
        embedding_scale=config.number("embedding_multiplier", 1),
        scales_input_embeds=True,
        attention_scale=config.number("attention_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
