"""DeepSeekMoE, and the routing that later DeepSeek models share with it."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError
from kvrelay.models.dense.llama import llama

# By topk_method: how many of a group's best experts rank it. With none, groups are ignored.
_GROUP_LEADERS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}


def deepseek_moe(config: ConfigFields) -> DecoderSpec:
    return with_deepseek_experts(llama(config), config, scales_normalized=False)


def with_deepseek_experts(
    spec: DecoderSpec, config: ConfigFields, scales_normalized: bool
) -> DecoderSpec:
    config.skip("aux_loss_alpha", "seq_aux", "ep_size")
    method = config.of_type("topk_method", "greedy")
    scoring = config.of_type("scoring_func", "softmax")
    if method not in _GROUP_LEADERS or scoring not in ("softmax", "sigmoid"):
        raise SetupError(
            f"topk_method {method!r:.60} with scoring_func {scoring!r:.60} is not supported: use "
            f"one of {', '.join(_GROUP_LEADERS)}, with softmax or sigmoid."
        )
    top_k, scale = config.size("num_experts_per_tok"), config.number("routed_scaling_factor", 1)
    normalize = config.switch("norm_topk_prob") and top_k > 1
    if normalize and not scales_normalized:  # before V3, it is one or the other
        scale = 1.0
    routing = Routing(top_k, scoring == "sigmoid", normalize, scale)
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if leaders := _GROUP_LEADERS[method]:
        routing = replace(routing, groups=groups, top_groups=top_groups, group_leaders=leaders)

    size, shared = config.size("moe_intermediate_size"), None
    if config.optional("n_shared_experts"):
        shared = DenseMlpSpec(size * config.size("n_shared_experts"), "mlp.shared_experts")
    count = config.size("n_routed_experts")
    experts = MoeSpec(count, size, routing, "router" if method == "noaux_tc" else None, shared)
    first, step = config.of_type("first_k_dense_replace", 0), config.size("moe_layer_freq", 1)
    mlps = (DenseMlpSpec() if at < first or at % step else experts for at in range(spec.layers))
    return replace(spec, mlps=tuple(mlps))


def mtp_layers(config: ConfigFields) -> int:
    config = config.renamed(num_nextn_predict_layers="num_mtp_layers")
    return int(config.of_type("num_nextn_predict_layers", 1))
