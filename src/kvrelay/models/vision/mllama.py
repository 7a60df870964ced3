"""Llama 3.2 Vision: some of Llama's layers cross-attend to the vision encoder's output."""

from dataclasses import dataclass, replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import CrossAttentionSpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import EncoderNames
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec
from kvrelay.models.vision.common import config_to_json, read_vision_model_config, vision_model_spec

_NAMES = EncoderNames(
    backbone=("vision_model.", "model.vision_model."),
    projector=("multi_modal_projector.", "model.multi_modal_projector."),
)
_INPUT_ONLY_TOKENS = 8  # `<|image|>` is the first


@dataclass(frozen=True)
class MllamaVisionSpec(VisionSpec):
    hidden_size: int  # the decoder's


def _language(config: ConfigFields) -> DecoderSpec:
    spec = base_spec(config, context_length=131072)
    cross = config.of_type("cross_attention_layers", [])
    if not cross or any(layer not in range(spec.layers) for layer in cross):
        raise SetupError(f"cross_attention_layers in config.json must be below {spec.layers}.")
    return replace(
        spec,
        attentions=tuple(
            CrossAttentionSpec() if layer in cross else SelfAttentionSpec()
            for layer in range(spec.layers)
        ),
        input_vocab_size=spec.vocab_size + _INPUT_ONLY_TOKENS,
    )


def mllama(config: ConfigFields) -> DecoderSpec:
    whole = read_vision_model_config(config, "mllama")
    encoder = MllamaVisionSpec(
        config_to_json(whole.vision_config), _NAMES, whole.text_config.hidden_size
    )
    return replace(vision_model_spec(whole, encoder, family=_language), tied_embeddings=False)
