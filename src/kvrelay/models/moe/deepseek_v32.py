"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention (DSA)."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import IndexerSpec, LatentAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Interleaving
from kvrelay.errors import SetupError
from kvrelay.models.common import layer_types
from kvrelay.models.moe.deepseek_v3 import with_listed_mlps

_GLM_DEFAULTS = {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
}


def deepseek_v32(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=163840)
    return _with_indexers(config, interleaved=False, shares=[])


def glm5(config: ConfigFields) -> DecoderSpec:
    config.skip("index_share_for_mtp_iteration")
    config.require(moe_router_dtype="float32")
    config = config.renamed(n_routed_experts="num_experts")
    return _with_indexers(config.with_defaults(**_GLM_DEFAULTS), True, _shares_selection(config))


def _with_indexers(config: ConfigFields, interleaved: bool, shares: list[bool]) -> DecoderSpec:
    config.require(indexer_rope_interleave=interleaved, rope_interleave=True)
    spec = with_listed_mlps(config)
    layer_types(
        config,
        ("indexed_attention", "deepseek_sparse_attention"),
        ["indexed_attention"] * spec.layers,
    )
    latent = spec.attentions[0]
    assert isinstance(latent, LatentAttentionSpec)
    indexer = IndexerSpec(
        heads=config.size("index_n_heads", 64),
        dim=config.size("index_head_dim", 128),
        top_k=config.size("index_topk", 2048),
    )
    if latent.query_rank is None or indexer.dim < latent.rope_dim:
        raise SetupError(
            "Sparse attention needs a q_lora_rank, and an index_head_dim of at least "
            "qk_rope_head_dim: restore the model's own config.json."
        )
    own, shared = replace(latent, indexer=indexer), replace(latent, shares_selection=True)
    pairs = Interleaving(("wq_b", "wk", "k_norm"), indexer.dim, latent.rope_dim)
    return replace(
        spec,
        attentions=tuple(shared if each else own for each in shares or [False] * spec.layers),
        naming=replace(spec.naming, interleavings=(pairs,) if interleaved else ()),
    )


def _shares_selection(config: ConfigFields) -> list[bool]:
    """For each layer: whether it has no indexer, and attends to what the last one chose."""
    layers = config.size("num_hidden_layers")
    period, first = config.size("index_topk_freq", 1), config.of_type("index_skip_topk_offset", 2)
    regular = ["S" if max(at - first + 1, 0) % period else "F" for at in range(layers)]
    config.skip("index_topk_pattern")
    kinds = (
        config.of_type("indexer_types", []) or config.values.get("index_topk_pattern") or regular
    )
    shares = [kind in ("shared", "S") for kind in kinds if kind in ("full", "F", "shared", "S")]
    if len(kinds) != layers or len(shares) != layers or shares[0]:
        raise SetupError(
            f"indexer_types in config.json must be {layers} of full and shared, full first."
        )
    return shares
