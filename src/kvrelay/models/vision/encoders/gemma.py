"""Gemma 3's SigLIP on one square, and Gemma 4's encoder for any shape. Both pool their patches."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.backbones import square_backbone
from kvrelay.models.vision.encoders.base import Encode, each_tile
from kvrelay.models.vision.encoders.inputs import checked_frames, checked_tensor
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.gemma import Gemma3VisionSpec, Gemma4VisionSpec


def load_gemma3(spec: Gemma3VisionSpec, loader: EncoderLoader) -> Encode:
    config, names = config_from_json(spec.config), spec.names
    width, eps, size = config.hidden_size, config.layer_norm_eps, config.image_size
    build_norm = partial(nn.LayerNorm, width, eps)
    norm = loader.module(build_norm, [f"{prefix}post_layernorm." for prefix in names.backbone])
    backbone = square_backbone(loader, config, names.backbone, (config.num_hidden_layers,))
    gains = loader.tensor([f"{p}mm_soft_emb_norm.weight" for p in names.projector], width)
    matrices = [f"{prefix}mm_input_projection_weight" for prefix in names.projector]
    projection = loader.tensor(matrices, width, spec.hidden_size)

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        pixels = checked_tensor(tensors, "pixel_values", config.num_channels, size, size)
        plane = norm(backbone(pixels)).T.unflatten(1, (size // config.patch_size, -1))
        rows = F.avg_pool2d(plane.float(), spec.pool_side).flatten(1).T
        rows = F.rms_norm(rows, (width,), 1 + gains.float(), eps)
        return rows.to(projection.dtype) @ projection

    return encode


def load_gemma4(spec: Gemma4VisionSpec, loader: EncoderLoader) -> Encode:
    from transformers import Gemma4VisionConfig, Gemma4VisionModel

    config, names = config_from_json(spec.config, Gemma4VisionConfig), spec.names
    model = loader.module(lambda: Gemma4VisionModel(config), names.backbone, with_buffers=True)
    width, patch = config.hidden_size, config.patch_size
    build = partial(nn.Linear, width, spec.hidden_size, bias=False)
    project = loader.module(build, [f"{p}embedding_projection." for p in names.projector])

    def encode_frame(pixels: Tensor) -> Tensor:
        """Without the processor's padding, which no patch attends to."""
        squares = pixels.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).permute(1, 3, 2, 4, 0)
        sides = (torch.arange(count, device=pixels.device) for count in squares.shape[:2])
        places = torch.cartesian_prod(*sides).flip(1)  # x, then y
        rows = model(squares.reshape(1, len(places), -1), places[None]).last_hidden_state
        projected: Tensor = project(F.rms_norm(rows.float(), (width,), eps=config.rms_norm_eps))
        return projected

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        frames = checked_frames(tensors, 3, patch * config.pooling_kernel_size)
        if max(frames.shape[2:]) > (longest := patch * config.position_embedding_size):
            raise InvalidRequest(f"The sides of a processed image must be at most {longest}.")
        return torch.cat(each_tile(encode_frame, frames.unbind()))

    return encode
