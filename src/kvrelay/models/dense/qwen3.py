"""Qwen3: a Qwen2 with norms on its queries and keys."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.dense.qwen2 import qwen2


def qwen3(config: ConfigFields) -> DecoderSpec:
    spec, bias = qwen2(config.with_defaults(head_dim=128)), config.switch("attention_bias")
    return replace(spec, qkv_bias=bias, output_bias=bias, qk_norm="shared")
