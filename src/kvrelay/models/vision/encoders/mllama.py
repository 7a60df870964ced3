"""Llama 3.2 Vision's encoder, whose rows become the KV of the cross-attention layers."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.base import Encode
from kvrelay.models.vision.encoders.inputs import checked_tensor
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.mllama import MllamaVisionSpec


def load_mllama(spec: MllamaVisionSpec, loader: EncoderLoader) -> Encode:
    from transformers.models.mllama import configuration_mllama as configs
    from transformers.models.mllama import modeling_mllama as modeling

    config = config_from_json(spec.config, configs.MllamaVisionConfig)
    model = loader.module(lambda: modeling.MllamaVisionModel(config), spec.names.backbone)
    build = partial(nn.Linear, config.vision_output_dim, spec.hidden_size)
    projector = loader.module(build, spec.names.projector)
    tiles, side = config.max_num_tiles, config.image_size

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        """Tiles attend to each other. Those that only pad the image give rows too."""
        pixels = checked_tensor(tensors, "pixel_values", tiles, config.num_channels, side, side)
        shape = checked_tensor(tensors, "aspect_ratio_ids", 1, floats=False).long()
        is_real = checked_tensor(tensors, "aspect_ratio_mask", tiles, floats=False)
        if not 0 <= shape.item() <= config.max_aspect_ratio_id:
            raise InvalidRequest(f"aspect_ratio_ids go up to {config.max_aspect_ratio_id}.")
        states = model(pixels[None, None], shape[None], is_real[None, None]).last_hidden_state
        rows: Tensor = projector(states.flatten(0, 3))
        return rows

    return encode
