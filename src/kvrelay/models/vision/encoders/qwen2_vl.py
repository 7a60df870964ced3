"""Qwen2-VL's and Qwen2.5-VL's encoder, for images and videos of any size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvrelay.models.vision.encoders.base import Encode, each_tile
from kvrelay.models.vision.encoders.inputs import checked_frames, patches_and_grid
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.qwen2_vl import QwenVisionSpec


def load_qwen2_vl(spec: QwenVisionSpec, loader: EncoderLoader) -> Encode:
    config_class, model_class = _classes(spec)
    config = config_from_json(spec.config, config_class)
    model = loader.module(lambda: model_class(config), spec.names.backbone)
    patch, merge, depth = config.patch_size, config.spatial_merge_size, config.temporal_patch_size

    def encode_step(frames: Tensor) -> Tensor:
        rows: Tensor = model(*patches_and_grid(frames, patch, merge, depth)).pooler_output
        return rows

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        """A video's steps in time do not attend to each other here."""
        frames = checked_frames(tensors, config.in_channels, patch * merge)
        return torch.cat(each_tile(encode_step, torch.split(frames, depth)))

    return encode


def _classes(spec: QwenVisionSpec) -> tuple[Any, Any]:
    if spec.has_windows:
        from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl as configs
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as newer

        return configs.Qwen2_5_VLVisionConfig, newer.Qwen2_5_VisionTransformerPretrainedModel
    from transformers.models.qwen2_vl import configuration_qwen2_vl as first
    from transformers.models.qwen2_vl import modeling_qwen2_vl as older

    return first.Qwen2VLVisionConfig, older.Qwen2VisionTransformerPretrainedModel
