"""Qwen1.5, Qwen2 and Qwen2.5."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import base_spec, sliding_windows


def qwen2(config: ConfigFields) -> DecoderSpec:
    spec = replace(base_spec(config, context_length=32768), qkv_bias=True)
    if chunked := config.of_type("dual_chunk_attention_config", {}):
        # Qwen2.5-1M attends as usual up to this length, and beyond it in a way that is not built.
        trained = ConfigFields(chunked).size("original_max_position_embeddings")
        spec = replace(spec, context_length=min(spec.context_length, trained))
    if not config.switch("use_sliding_window"):
        config.skip("sliding_window", "max_window_layers", "layer_types")
        return spec
    first = config.of_type("max_window_layers", 28)
    return replace(spec, attentions=sliding_windows(config, spec, lambda layer: layer >= first))
