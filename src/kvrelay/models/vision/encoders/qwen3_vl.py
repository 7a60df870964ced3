"""The encoder of Qwen3-VL, which is also that of Qwen3.5 and 3.6."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvrelay.models.vision.encoders.base import Encode, each_tile
from kvrelay.models.vision.encoders.inputs import checked_frames, patches_and_grid
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.qwen3_vl import Qwen3VisionSpec


def load_qwen3_vl(spec: Qwen3VisionSpec, loader: EncoderLoader) -> Encode:
    from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

    config = config_from_json(spec.config, Qwen3VLVisionConfig)
    model = loader.module(lambda: Qwen3VLVisionModel(config), spec.names.backbone)
    patch, merge, depth = config.patch_size, config.spatial_merge_size, config.temporal_patch_size

    def encode_step(frames: Tensor) -> Tensor:
        """Each row is an embedding, and then its features for each DeepStack layer."""
        output = model(*patches_and_grid(frames, patch, merge, depth))
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        frames = checked_frames(tensors, config.in_channels, patch * merge)
        return torch.cat(each_tile(encode_step, torch.split(frames, depth)))

    return encode
