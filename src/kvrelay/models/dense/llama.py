"""Llama 1 to 3, and the many models that use its class."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, ScoreSpec
from kvrelay.models.common import base_spec


def llama(config: ConfigFields) -> DecoderSpec:
    bias = config.switch("attention_bias")
    spec = base_spec(config, context_length=2048)
    return replace(spec, qkv_bias=bias, output_bias=bias, mlp_bias=config.switch("mlp_bias"))


def llama_classifier(config: ConfigFields) -> DecoderSpec:
    """SGLang's own class."""
    head = ScoreSpec(config.size("classification_out_size"), None, module="classification_head")
    return replace(llama(config), generates=False, score=head)
