"""DeepSeek-V3 and R1."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError
from kvrelay.models.common import skipping_mtp, with_latent_attention
from kvrelay.models.dense.llama import llama
from kvrelay.models.moe.deepseek import mtp_layers, with_deepseek_experts
from kvrelay.models.moe.deepseek_v2 import LATENT_DEFAULTS

_EXPERT_DEFAULTS = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def deepseek_v3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        **LATENT_DEFAULTS, **_EXPERT_DEFAULTS, max_position_embeddings=4096
    )
    spec = with_deepseek_experts(llama(config), config, scales_normalized=True)
    spec = with_latent_attention(spec, config, config.switch("rope_interleave", True))
    return skipping_mtp(replace(spec, mtp_layout="deepseek"), mtp_layers(config))


def with_listed_mlps(config: ConfigFields) -> DecoderSpec:
    """A DeepSeek-V3 whose config may say which layers have experts."""
    if not (kinds := config.of_type("mlp_layer_types", [])):
        return deepseek_v3(config)
    spec = deepseek_v3(config.updated({"first_k_dense_replace": 0}))
    if len(kinds) != spec.layers or any(kind not in ("dense", "sparse") for kind in kinds):
        raise SetupError(
            f"mlp_layer_types in config.json must be {spec.layers} of dense and sparse."
        )
    mlps = (DenseMlpSpec() if kind == "dense" else spec.mlps[0] for kind in kinds)
    return replace(spec, mlps=tuple(mlps))
