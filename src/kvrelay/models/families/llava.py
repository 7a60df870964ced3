"""LLaVA 1.5, NeXT, NeXT-Video and OneVision, in transformers' layout and in their own; and Pixtral
and Mistral 3, which transformers lays out as LLaVAs."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families.common import Family
from kvrelay.models.families.llama import llama, mistral
from kvrelay.models.families.nested import nested
from kvrelay.models.families.qwen import qwen2
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.backbones import depths
from kvrelay.models.vision.configs import frozen, parsed, whole_config
from kvrelay.models.vision.llava_config import SIGLIP, converted_rows, original_rows
from kvrelay.models.vision.llava_tower import LlavaTower, Places, Projector
from kvrelay.models.vision.pixtral_tower import Merger, PixtralTower
from kvrelay.models.vision.tower_folder import HELD_TOWER


def _old_and_new(*names: str) -> tuple[str, ...]:
    return (*names, *(f"model.{name}" for name in names))


_CONVERTED = Places(
    backbone=_old_and_new("vision_tower.vision_model.", "vision_tower."),
    projector=_old_and_new("multi_modal_projector."),
    resampler=_old_and_new("vision_resampler."),
    newline=_old_and_new("image_newline"),
)
_ORIGINAL = Places(
    backbone=(f"{HELD_TOWER}vision_model.", HELD_TOWER),
    projector=("model.mm_projector.",),
    resampler=("model.vision_resampler.",),
    newline=("model.image_newline",),
)
# For training, or restating the tower's own config.
_UNUSED_BY_ORIGINAL = re.compile(
    r"(un)?freeze_.*|tune_.*|.*_lr|mm_tunable_parts|use_mm_proj|mm_hidden_size|mm_vision_tower"
    r"|mm_use_im_patch_token|image_(crop|split)_resolution|image_grid_pinpoints|image_token_index"
    r"|vision_tower_pretrained|(use_)?pos_skipping.*|ignore_index|max_sequence_length|force_sample"
    r"|faster_token_stride|add_time_instruction|mm_spatial_pool_out_channels|projector_hidden_act"
    r"|text_config|vision_feature_.*"
)


def _converted(model_type: str, config: ConfigFields) -> DecoderSpec:
    whole = whole_config(config, model_type)
    config.skip("use_image_newline_parameter")
    vision = whole.vision_config
    shared = frozen(vision), depths(vision, whole.vision_feature_layer), _projector(whole)
    if vision.model_type == "pixtral" and model_type == "mistral3":
        merger = Merger(whole.spatial_merge_size, whole.text_config.rms_norm_eps)
        return nested(whole, PixtralTower(*shared, merger))
    if vision.model_type == "pixtral" and model_type == "llava":
        return nested(whole, PixtralTower(*shared))
    if model_type == "mistral3":
        raise SetupError("The vision_config of a Mistral 3 must be of the type pixtral.")
    return nested(whole, LlavaTower(*shared, converted_rows(whole), _CONVERTED))


def _projector(whole: Any) -> Projector:
    activation, has_bias = whole.projector_hidden_act, whole.multimodal_projector_bias
    return Projector(
        ("linear_1.", "linear_2."), whole.text_config.hidden_size, activation, has_bias
    )


def _original(family: Family, config: ConfigFields) -> DecoderSpec:
    spec = family(config)
    config.require(mm_use_im_start_end=False, add_faster_video=False)
    config.skip(*filter(_UNUSED_BY_ORIGINAL.fullmatch, config.values))
    stated = config.of_type("vision_config", {})
    vision = parsed(stated.get("model_type"), stated)
    rows = original_rows(config, vision)
    layer = config.of_type("mm_vision_select_layer", -2)
    taken = depths(vision, -2 if vision.model_type == SIGLIP else layer)  # as its own code does
    projector = Projector(_linears(config.of_type("mm_projector_type", "linear")), spec.hidden_size)
    return replace(spec, vision=LlavaTower(frozen(vision), taken, projector, rows, _ORIGINAL))


def _linears(kind: str) -> tuple[str, ...]:
    if kind == "linear":
        return ("",)
    if not (match := re.fullmatch(r"mlp([1-9])x_gelu", kind)):
        raise SetupError(
            f"mm_projector_type in config.json is {kind!r:.60}: only linear and mlpNx_gelu can be "
            "followed."
        )
    return tuple(f"{2 * at}." for at in range(int(match[1])))


FAMILIES: dict[str, Family] = {
    "LlavaForConditionalGeneration": partial(_converted, "llava"),
    "LlavaNextForConditionalGeneration": partial(_converted, "llava_next"),
    "LlavaNextVideoForConditionalGeneration": partial(_converted, "llava_next_video"),
    "LlavaOnevisionForConditionalGeneration": partial(_converted, "llava_onevision"),
    "Mistral3ForConditionalGeneration": partial(_converted, "mistral3"),
    "LlavaLlamaForCausalLM": partial(_original, llama),
    "LlavaVidForCausalLM": partial(_original, llama),
    "LlavaMistralForCausalLM": partial(_original, mistral),
    "LlavaQwenForCausalLM": partial(_original, qwen2),
}
