"""SmolVLM's encoder: a ViT on square tiles, and a pixel shuffle into fewer rows."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.base import Encode, each_tile
from kvrelay.models.vision.encoders.inputs import checked_tensor
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.smolvlm import SmolVisionSpec


def load_smolvlm(spec: SmolVisionSpec, loader: EncoderLoader) -> Encode:
    from transformers import Idefics3VisionConfig
    from transformers.models.idefics3 import modeling_idefics3 as modeling

    config = config_from_json(spec.config, Idefics3VisionConfig)
    text = SimpleNamespace(hidden_size=spec.hidden_size)
    whole = SimpleNamespace(vision_config=config, text_config=text, scale_factor=spec.scale_factor)
    model = loader.module(lambda: modeling.Idefics3VisionTransformer(config), spec.names.backbone)
    connector = loader.module(lambda: modeling.Idefics3Connector(whole), spec.names.projector)
    side, patch = config.image_size, config.patch_size

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        """`pixel_values`, and a `pixel_attention_mask` if some of them are padding."""
        pixels = checked_tensor(tensors, "pixel_values", None, config.num_channels, side, side)
        patches = _real_patches(tensors, pixels, patch)

        def encode_tile(at: int) -> Tensor:
            states = model(pixels[at, None], patch_attention_mask=patches[at, None])
            rows: Tensor = connector(states.last_hidden_state)[0]
            return rows

        return torch.cat(each_tile(encode_tile, range(len(pixels))))

    return encode


def _real_patches(tensors: Mapping[str, Tensor], pixels: Tensor, patch: int) -> Tensor:
    tiles, _, side, _ = pixels.shape
    if "pixel_attention_mask" not in tensors:
        return pixels.new_ones(tiles, side // patch, side // patch, dtype=torch.bool)
    mask = checked_tensor(tensors, "pixel_attention_mask", tiles, side, side, floats=False) != 0
    patches = mask.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).any(3)
    if not patches[:, 0, 0].all():
        raise InvalidRequest("The pixel_attention_mask must cover the first patch of each tile.")
    return patches
