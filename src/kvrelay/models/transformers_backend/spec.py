"""Whether transformers has a class for a config that could use the paged KV cache, and its spec."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import NO_ROTARY, DenseMlpSpec, RotarySpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.rope import LENGTH_DEPENDENT, rotary_spec
from kvrelay.errors import SetupError

_LAYER_TYPES = {"full_attention", "sliding_attention"}


@contextlib.contextmanager
def explaining_failures(architecture: str) -> Iterator[None]:
    """Whatever fails inside becomes one line that says why the model cannot be served."""
    try:
        yield
    except Exception as error:  # transformers raises every kind
        is_ours = isinstance(error, SetupError)
        reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
        raise SetupError(
            f"{architecture:.100} has no native decoder, and cannot run through transformers "
            f"either. {' '.join(reason.split()):.400}"
        ) from error


def class_and_config(architecture: str, config: str) -> tuple[Any, Any]:
    import transformers  # slow, and native families do without it
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise SetupError(
            f"Transformers {transformers.__version__} has no causal language model of that name: "
            "see docs/models.md for the families."
        )
    model_class = getattr(transformers, architecture)
    values = json.loads(config, object_hook=_special_float)
    return model_class, model_class.config_class.from_dict(values)


def transformers_spec(architecture: str, values: dict[str, Any]) -> DecoderSpec:
    """Its heads and windows are provisional: the decoder takes them from a first pass."""
    with explaining_failures(architecture):
        model_class, config = class_and_config(architecture, json.dumps(values))
        if not model_class.is_backend_compatible():
            raise SetupError("Its class does not use transformers' attention interface throughout.")
        if config.is_encoder_decoder or config.get_text_config() is not config:
            raise SetupError("It is more than a text decoder.")
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise SetupError(f"It has {min(others)} layers, and the pool serves only attention.")
        heads = config.num_attention_heads
        return DecoderSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=0,
            heads=heads,
            kv_heads=heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            norm_eps=0.0,
            rotary=_rotary(config),
            context_length=config.max_position_embeddings,
            attentions=(SelfAttentionSpec(),) * config.num_hidden_layers,
            mlps=(DenseMlpSpec(),) * config.num_hidden_layers,
            tied_embeddings=False,
            transformers_class=architecture,
        )


def _special_float(value: dict[str, Any]) -> Any:
    """As transformers writes an infinity in JSON."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _rotary(config: Any) -> RotarySpec:
    """Only to tell whether its angles depend on a sequence's length."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in LENGTH_DEPENDENT:
        return rotary_spec(ConfigFields(config.to_dict()))
    if any(isinstance(own, dict) and own.get("rope_type") == "longrope" for own in rope.values()):
        raise SetupError("Its rope settings are by layer type, and 'longrope' is among them.")
    return NO_ROTARY
