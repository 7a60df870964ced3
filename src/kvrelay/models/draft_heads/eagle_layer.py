"""The spec of the Llama or Qwen layer in an EAGLE or EAGLE-3 head."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.rope import check_width
from kvrelay.config.weight_names import Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, sliding_windows
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint, check_same_size
from kvrelay.models.draft_heads.one_layer import LAYER

_SPECULATORS_LAYER = "transformer_layer_config"


def is_speculators(config: ConfigFields) -> bool:
    """That library nests the layer's config. Everyone else's is flat."""
    return _SPECULATORS_LAYER in config.values


def find_layer(checkpoint: HeadCheckpoint, norm: str) -> Naming | None:
    """The names of a layer that has this norm, wherever the checkpoint keeps it."""
    for body in ("", "model."):
        for layer in (LAYER, "midlayer", "transformer"):
            if checkpoint.has(f"{body}{layer}.{norm}.weight", if_dummy=True):
                return Naming(body=body, renames=((LAYER, layer),))
    return None


def layer_spec(checkpoint: HeadCheckpoint, naming: Naming, target: DecoderSpec) -> DecoderSpec:
    config = checkpoint.config
    config = config.within(_SPECULATORS_LAYER) if is_speculators(config) else config
    kind = config.choice("model_type", "llama", "mistral", "qwen2", "qwen3")
    config = config.with_defaults(head_dim=128) if kind == "qwen3" else config
    spec = base_spec(config, context_length=2048, partial_rotary=True)
    if spec.layers != 1:
        raise SetupError(f"It has {spec.layers} layers: only heads of one layer are supported.")
    check_same_size("vocab_size", spec.vocab_size, target.vocab_size)
    check_width(*spec.rotation(0), spec.head_dim)

    def has(tensor: str, if_dummy: bool) -> bool:
        return checkpoint.has(naming.body + naming.renamed(f"{LAYER}.{tensor}"), if_dummy)

    bias = config.switch("attention_bias")
    if config.values.get("layer_types"):  # without it, a stated sliding_window is not in use
        spec = replace(spec, attentions=sliding_windows(config, spec, lambda layer: False))
    spec = replace(
        spec,
        context_length=target.context_length,
        input_vocab_size=target.embedding_rows,
        tied_embeddings=False,
        qkv_bias=has("self_attn.q_proj.bias", bias or kind == "qwen2"),
        output_bias=has("self_attn.o_proj.bias", bias),
        mlp_bias=has("mlp.up_proj.bias", config.switch("mlp_bias")),
        qk_norm="shared" if has("self_attn.q_norm.weight", kind == "qwen3") else None,
        naming=naming,
        quantization=checkpoint.quantization,
    )
    if spec.long_rope_threshold:
        raise SetupError(
            f"Its rope scaling {spec.rotary.scaling!r} changes with a sequence's length, which is "
            "not supported in a head."
        )
    return spec
