"""GLM-Image's autoregressive stage. It reads text and images, and writes only image codes."""

from dataclasses import dataclass, replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.rope import with_sections
from kvrelay.config.weight_names import EncoderNames, Naming
from kvrelay.models.common import base_spec, fused_gate_up
from kvrelay.models.dense.glm import GLM4_NORMS
from kvrelay.models.vision.common import config_to_json, read_vision_model_config, vision_model_spec

_LANGUAGE = "model.language_model."
_NAMES = EncoderNames(backbone=("model.visual.",), projector=("model.vqmodel.",))


@dataclass(frozen=True)
class GlmImageVisionSpec(VisionSpec):
    codebook: str  # transformers' config of the VQ model, as sorted JSON
    embedding: str  # the name of the decoder's embedding
    embedding_shape: tuple[int, int]


def _language(config: ConfigFields) -> DecoderSpec:
    spec = base_spec(config, context_length=131072, partial_rotary=True)
    return replace(
        with_sections(spec, config, default=(8, 12, 12)),
        vocab_size=config.size("vision_vocab_size"),
        input_vocab_size=spec.vocab_size,
        qkv_bias=config.switch("attention_bias", True),
        norm_placement="both",
    )


def glm_image(config: ConfigFields) -> DecoderSpec:
    whole = read_vision_model_config(config, "glm_image")
    text = whole.text_config
    encoder = GlmImageVisionSpec(
        config=config_to_json(whole.vision_config),
        names=_NAMES,
        codebook=config_to_json(whole.vq_config),
        embedding=f"{_LANGUAGE}embed_tokens.weight",
        embedding_shape=(text.vocab_size, text.hidden_size),
    )
    gate_up = fused_gate_up("gate_up_proj", text.intermediate_size)
    naming = Naming(_LANGUAGE, renames=GLM4_NORMS, fusions=(gate_up,))
    return replace(vision_model_spec(whole, encoder, naming, _language), tied_embeddings=False)
