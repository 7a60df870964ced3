"""SmolVLM and Idefics3, which differ only in name: square tiles, each shuffled into fewer rows."""

from dataclasses import dataclass

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import EncoderNames, Naming
from kvrelay.models.vision.common import config_to_json, read_vision_model_config, vision_model_spec

_NAMES = EncoderNames(backbone=("model.vision_model.",), projector=("model.connector.",))


@dataclass(frozen=True)
class SmolVisionSpec(VisionSpec):
    scale_factor: int
    hidden_size: int  # the decoder's


def smolvlm(config: ConfigFields, model_type: str) -> DecoderSpec:
    whole = read_vision_model_config(config, model_type)
    config.skip("use_reentrant_checkpointing")
    vision = config_to_json(whole.vision_config)
    encoder = SmolVisionSpec(vision, _NAMES, whole.scale_factor, whole.text_config.hidden_size)
    return vision_model_spec(whole, encoder, Naming("model.text_model."))
