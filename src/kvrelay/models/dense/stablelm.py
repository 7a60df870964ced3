"""StableLM."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec


def stablelm(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(rms_norm_eps="layer_norm_eps")
    config = config.with_defaults(rms_norm_eps=1e-5, partial_rotary_factor=0.25)
    config.skip("rotary_scaling_factor")  # its code never read it
    return replace(
        base_spec(config, context_length=4096, partial_rotary=True),
        norm=NormSpec(centered=True, has_bias=True),
        qk_norm="listed" if config.switch("qk_layernorm") else None,
        norm_placement="parallel" if config.switch("use_parallel_residual") else "before",
        qkv_bias=config.switch("use_qkv_bias"),
        naming=Naming(renames=(("q_norm", "q_layernorm"), ("k_norm", "k_layernorm"))),
    )


def stablelm_epoch(config: ConfigFields) -> DecoderSpec:
    """The config of StableLM's own code, from before transformers had the family."""
    config.skip("num_heads")
    return stablelm(config.renamed(layer_norm_eps="norm_eps", partial_rotary_factor="rope_pct"))
