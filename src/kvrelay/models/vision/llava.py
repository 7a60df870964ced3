"""LLaVA 1.5, NeXT, NeXT-Video and OneVision, in transformers' layout and in the original one."""

import re
from dataclasses import dataclass, replace

from kvrelay.config.encoder_folder import ORIGINAL_ENCODER_PREFIX
from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import EncoderNames
from kvrelay.errors import SetupError
from kvrelay.models.common import Family
from kvrelay.models.vision.common import (
    ProjectorSpec,
    config_to_json,
    feature_depths,
    llava_projector,
    parse_config,
    read_vision_model_config,
    vision_model_spec,
)
from kvrelay.models.vision.llava_tiling import (
    SIGLIP,
    LlavaTiling,
    converted_tiling,
    original_tiling,
)
from kvrelay.models.vision.pixtral import pixtral


@dataclass(frozen=True)
class LlavaVisionSpec(VisionSpec):
    depths: tuple[int, ...]  # features are taken after this many layers, and concatenated
    projector: ProjectorSpec
    tiling: LlavaTiling


def _old_and_new(*names: str) -> tuple[str, ...]:
    return (*names, *(f"model.{name}" for name in names))


_CONVERTED = EncoderNames(
    backbone=_old_and_new("vision_tower.vision_model.", "vision_tower."),
    projector=_old_and_new("multi_modal_projector."),
    resampler=_old_and_new("vision_resampler."),
    newline=_old_and_new("image_newline"),
)
_ORIGINAL = EncoderNames(
    backbone=(f"{ORIGINAL_ENCODER_PREFIX}vision_model.", ORIGINAL_ENCODER_PREFIX),
    projector=("model.mm_projector.",),
    resampler=("model.vision_resampler.",),
    newline=("model.image_newline",),
)
# For training, or restating the encoder's own config.
_UNUSED_BY_ORIGINAL = re.compile(
    r"(un)?freeze_.*|tune_.*|.*_lr|mm_tunable_parts|use_mm_proj|mm_hidden_size|mm_vision_tower"
    r"|mm_use_im_patch_token|image_(crop|split)_resolution|image_grid_pinpoints|image_token_index"
    r"|vision_tower_pretrained|(use_)?pos_skipping.*|ignore_index|max_sequence_length|force_sample"
    r"|faster_token_stride|add_time_instruction|mm_spatial_pool_out_channels|projector_hidden_act"
    r"|text_config|vision_feature_.*"
)


def llava(config: ConfigFields, model_type: str) -> DecoderSpec:
    """In transformers' layout."""
    whole = read_vision_model_config(config, model_type)
    config.skip("use_image_newline_parameter")
    vision = whole.vision_config
    if vision.model_type == "pixtral" and model_type == "llava":
        return pixtral(whole, merger=None)
    backbone, projector = config_to_json(vision), llava_projector(whole)
    depths = feature_depths(vision, whole.vision_feature_layer)
    encoder = LlavaVisionSpec(backbone, _CONVERTED, depths, projector, converted_tiling(whole))
    return vision_model_spec(whole, encoder)


def original_llava(config: ConfigFields, family: Family) -> DecoderSpec:
    """As LLaVA's own code saves it: the config of the text `family`, with added fields."""
    spec = family(config)
    config.require(mm_use_im_start_end=False, add_faster_video=False)
    config.skip(*filter(_UNUSED_BY_ORIGINAL.fullmatch, config.values))
    stated = config.of_type("vision_config", {})
    vision = parse_config(stated.get("model_type"), stated)
    tiling = original_tiling(config, vision)
    layer = config.of_type("mm_vision_select_layer", -2)
    # Its own code ignores that field for SigLIP.
    depths = feature_depths(vision, -2 if vision.model_type == SIGLIP else layer)
    linears = _linears(config.of_type("mm_projector_type", "linear"))
    projector = ProjectorSpec(linears, spec.hidden_size)
    encoder = LlavaVisionSpec(config_to_json(vision), _ORIGINAL, depths, projector, tiling)
    return replace(spec, vision=encoder)


def _linears(kind: str) -> tuple[str, ...]:
    if kind == "linear":
        return ("",)
    if not (match := re.fullmatch(r"mlp([1-9])x_gelu", kind)):
        raise SetupError(
            f"mm_projector_type in config.json is {kind!r:.60}: only linear and mlpNx_gelu are "
            "supported."
        )
    return tuple(f"{2 * at}." for at in range(int(match[1])))
