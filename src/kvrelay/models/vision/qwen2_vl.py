"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE, and an encoder for images of any size."""

from dataclasses import dataclass

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.rope import with_sections
from kvrelay.config.weight_names import EncoderNames, Naming
from kvrelay.models.dense.qwen2 import qwen2
from kvrelay.models.vision.common import config_to_json, read_vision_model_config, vision_model_spec

_NAMES = EncoderNames(backbone=("visual.", "model.visual."))


@dataclass(frozen=True)
class QwenVisionSpec(VisionSpec):
    has_windows: bool  # Qwen2.5-VL's


def _language(config: ConfigFields) -> DecoderSpec:
    return with_sections(qwen2(config), config, default=(16, 24, 24))


def qwen2_vl(config: ConfigFields, model_type: str) -> DecoderSpec:
    whole = read_vision_model_config(config, model_type)
    config.skip(*whole.text_config.to_dict(), "rope_scaling", "rope_theta")  # when not nested
    backbone = config_to_json(whole.vision_config)
    encoder = QwenVisionSpec(backbone, _NAMES, has_windows=model_type == "qwen2_5_vl")
    naming = Naming(other_bodies=("model.language_model.",))
    return vision_model_spec(whole, encoder, naming, _language)
