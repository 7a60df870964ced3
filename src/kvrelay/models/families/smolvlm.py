"""SmolVLM and Idefics3, which differ only in name: square tiles, each shuffled into fewer rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families.nested import nested
from kvrelay.models.naming import Naming
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.configs import frozen, thawed, whole_config
from kvrelay.models.vision.inputs import shaped
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.threads import each_tile
from kvrelay.models.vision.tower import Encoder

_VISION, _CONNECTOR = "model.vision_model.", "model.connector."


@dataclass(frozen=True)
class SmolTower:
    vision: str
    scale_factor: int
    hidden_size: int
    prefixes = (_VISION, _CONNECTOR)

    def load(self, parts: Parts) -> Encoder:
        from transformers import Idefics3VisionConfig
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        config = thawed(self.vision, Idefics3VisionConfig)
        text = SimpleNamespace(hidden_size=self.hidden_size)
        whole = SimpleNamespace(
            vision_config=config, text_config=text, scale_factor=self.scale_factor
        )
        model = parts.module(lambda: modeling.Idefics3VisionTransformer(config), [_VISION])
        connector = parts.module(lambda: modeling.Idefics3Connector(whole), [_CONNECTOR])
        side, patch = config.image_size, config.patch_size

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            """`pixel_values`, and a `pixel_attention_mask` if some of them are padding."""
            pixels = shaped(tensors, "pixel_values", None, config.num_channels, side, side)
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
    mask = shaped(tensors, "pixel_attention_mask", tiles, side, side, floats=False) != 0
    patches = mask.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).any(3)
    if not patches[:, 0, 0].all():
        raise InvalidRequest("The pixel_attention_mask must cover the first patch of each tile.")
    return patches


def _smolvlm(config: ConfigFields, model_type: str) -> DecoderSpec:
    whole = whole_config(config, model_type)
    config.skip("use_reentrant_checkpointing")
    vision = frozen(whole.vision_config)
    tower = SmolTower(vision, whole.scale_factor, whole.text_config.hidden_size)
    return nested(whole, tower, Naming("model.text_model."))


FAMILIES = {
    "Idefics3ForConditionalGeneration": lambda config: _smolvlm(config, "idefics3"),
    "SmolVLMForConditionalGeneration": lambda config: _smolvlm(config, "smolvlm"),
}
