"""OLMo 2 and 3: norms after each block, and over whole queries and keys."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.rope import split_by_layer_type
from kvrelay.models.common import sliding_windows, with_local_rope
from kvrelay.models.dense.llama import llama


def olmo2(config: ConfigFields) -> DecoderSpec:
    spec = llama(config.with_defaults(rms_norm_eps=1e-5))
    return replace(spec, qk_norm="whole", norm_placement="after")


def olmo3(config: ConfigFields) -> DecoderSpec:
    """Only its full-attention layers scale their rope."""
    config, local = split_by_layer_type(config.with_defaults(rope_theta=5e5))
    spec = olmo2(config)
    attentions = sliding_windows(config, spec, lambda layer: layer % 4 < 3)
    return replace(spec, attentions=with_local_rope(attentions, local, spec.rotary.theta))
