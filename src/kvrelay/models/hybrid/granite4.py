"""Granite 4: Granite with experts, in which Mamba-2 may take the place of attention."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import NO_ROTARY
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.recurrent_specs import Mamba2Spec
from kvrelay.models.common import layer_types
from kvrelay.models.hybrid.mamba import fused_input, step_limits
from kvrelay.models.moe.granite_moe import granite_moe

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


def granite4(config: ConfigFields) -> DecoderSpec:
    config.skip(*(name for name in config.values if name.startswith(("mamba_", "time_step_"))))
    config.skip("init_method", "normalization_function")
    spec = granite_moe(config.with_defaults(shared_intermediate_size=1024))
    if config.choice("position_embedding_type", "nope", "rope") == "nope":
        spec = replace(spec, rotary=NO_ROTARY, longest_context=None)
    config = config.renamed(layer_types="layers_block_type")
    kinds = layer_types(config, _MAMBA + _ATTENTION, ["mamba"] * spec.layers)
    if set(kinds).isdisjoint(_MAMBA):
        return spec
    mamba = _mamba(config, spec.hidden_size)
    blocks = zip(kinds, spec.attentions, strict=True)
    return replace(
        spec,
        attentions=tuple(mamba if kind in _MAMBA else block for kind, block in blocks),
        naming=replace(spec.naming, fusions=(*spec.naming.fusions, fused_input(mamba))),
    )


def _mamba(config: ConfigFields, hidden_size: int) -> Mamba2Spec:
    config.require(hidden_act="silu")
    heads = config.size("mamba_n_heads", 128)
    return Mamba2Spec(
        heads=heads,
        head_dim=config.size("mamba_expand", 2) * hidden_size // heads,
        groups=config.size("mamba_n_groups", 1),
        state_size=config.size("mamba_d_state", 256),
        taps=config.size("mamba_d_conv", 4),
        conv_bias=config.switch("mamba_conv_bias", True),
        projection_bias=config.switch("mamba_proj_bias"),
        step_limits=step_limits(config),
    )
