"""Pixtral, which transformers lays out as a LLaVA, and Mistral 3, which merges its patches."""

from dataclasses import dataclass
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import EncoderNames
from kvrelay.errors import SetupError
from kvrelay.models.vision.common import (
    ProjectorSpec,
    config_to_json,
    feature_depths,
    llava_projector,
    read_vision_model_config,
    vision_model_spec,
)

_NAMES = EncoderNames(
    backbone=("vision_tower.", "model.vision_tower."),
    projector=("multi_modal_projector.", "model.multi_modal_projector."),
)


@dataclass(frozen=True)
class PatchMergerSpec:
    side: int  # of the squares of patches that become one row
    norm_eps: float


@dataclass(frozen=True)
class PixtralVisionSpec(VisionSpec):
    depths: tuple[int, ...]
    projector: ProjectorSpec
    merger: PatchMergerSpec | None  # Mistral 3's


def pixtral(whole: Any, merger: PatchMergerSpec | None) -> DecoderSpec:
    """From transformers' config object."""
    vision = whole.vision_config
    depths = feature_depths(vision, whole.vision_feature_layer)
    encoder = PixtralVisionSpec(
        config_to_json(vision), _NAMES, depths, llava_projector(whole), merger
    )
    return vision_model_spec(whole, encoder)


def mistral3(config: ConfigFields) -> DecoderSpec:
    whole = read_vision_model_config(config, "mistral3")
    config.skip("use_image_newline_parameter")
    if whole.vision_config.model_type != "pixtral":
        raise SetupError("The vision_config of a Mistral 3 must be of the type pixtral.")
    return pixtral(whole, PatchMergerSpec(whole.spatial_merge_size, whole.text_config.rms_norm_eps))
