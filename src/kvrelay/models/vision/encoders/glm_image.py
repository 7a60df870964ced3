"""GLM-Image's encoder: each patch becomes its nearest code, and then that token's embedding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.base import Encode, spread
from kvrelay.models.vision.encoders.inputs import checked_frames, patches_and_grid
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.glm_image import GlmImageVisionSpec

_BLOCK_ROWS = 512  # whose distances to all the codes are held at once


def load_glm_image(spec: GlmImageVisionSpec, loader: EncoderLoader) -> Encode:
    from transformers.models.glm_image import configuration_glm_image as configs
    from transformers.models.glm_image import modeling_glm_image as modeling

    config = config_from_json(spec.config, configs.GlmImageVisionConfig)
    codes = config_from_json(spec.codebook, configs.GlmImageVQVAEConfig)
    model = loader.module(lambda: modeling.GlmImageVisionModel(config), spec.names.backbone)
    quantizer = loader.module(lambda: modeling.GlmImageVQVAE(codes), spec.names.projector)
    embedding = loader.tensor([spec.embedding], *spec.embedding_shape, rows=codes.num_embeddings)

    def embed_codes(states: Tensor) -> Tensor:
        as_image = states.T[None, :, :, None].to(embedding.dtype)
        return embedding[quantizer.encode(as_image).image_tokens]

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        frames = checked_frames(tensors, config.in_channels, config.patch_size)
        if len(frames) > 1:
            raise InvalidRequest("This model takes no video.")
        states = model(*patches_and_grid(frames, config.patch_size, 1, 1)).last_hidden_state
        return torch.cat(spread(embed_codes, torch.split(states, _BLOCK_ROWS)))

    return encode
