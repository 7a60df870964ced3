"""Qwen2-VL and Qwen2.5-VL: Qwen2 under M-RoPE, behind a tower for pictures of any size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families.nested import nested
from kvrelay.models.families.qwen import qwen2
from kvrelay.models.naming import Naming
from kvrelay.models.rotary_config import with_sections
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.configs import frozen, thawed, whole_config
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.patches import checked_frames, patches_and_grid
from kvrelay.models.vision.threads import each_tile
from kvrelay.models.vision.tower import Encoder


@dataclass(frozen=True)
class QwenTower:
    vision: str
    has_windows: bool  # Qwen2.5-VL's
    prefixes = ("visual.", "model.visual.")

    def load(self, parts: Parts) -> Encoder:
        config_class, model_class = self._classes()
        config = thawed(self.vision, config_class)
        model = parts.module(lambda: model_class(config), self.prefixes)
        patch, merge, depth = (
            config.patch_size,
            config.spatial_merge_size,
            config.temporal_patch_size,
        )

        def encode_step(frames: Tensor) -> Tensor:
            rows: Tensor = model(*patches_and_grid(frames, patch, merge, depth)).pooler_output
            return rows

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            """A video's steps in time do not attend to each other here."""
            frames = checked_frames(tensors, config.in_channels, patch * merge)
            return torch.cat(each_tile(encode_step, torch.split(frames, depth)))

        return encode

    def _classes(self) -> tuple[Any, Any]:
        if self.has_windows:
            from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl as configs
            from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as newer

            return configs.Qwen2_5_VLVisionConfig, newer.Qwen2_5_VisionTransformerPretrainedModel
        from transformers.models.qwen2_vl import configuration_qwen2_vl as first
        from transformers.models.qwen2_vl import modeling_qwen2_vl as older

        return first.Qwen2VLVisionConfig, older.Qwen2VisionTransformerPretrainedModel


def _language(config: ConfigFields) -> DecoderSpec:
    return with_sections(qwen2(config), config, default=(16, 24, 24))


def _qwen_vl(config: ConfigFields, model_type: str) -> DecoderSpec:
    whole = whole_config(config, model_type)
    config.skip(*whole.text_config.to_dict(), "rope_scaling", "rope_theta")  # when not nested
    tower = QwenTower(frozen(whole.vision_config), has_windows=model_type == "qwen2_5_vl")
    return nested(whole, tower, Naming(other_bodies=("model.language_model.",)), _language)


FAMILIES = {
    "Qwen2VLForConditionalGeneration": lambda config: _qwen_vl(config, "qwen2_vl"),
    "Qwen2_5_VLForConditionalGeneration": lambda config: _qwen_vl(config, "qwen2_5_vl"),
}
