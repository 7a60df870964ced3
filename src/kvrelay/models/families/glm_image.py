"""GLM-Image's autoregressive stage. It reads text and pictures, and writes only image codes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families.common import common
from kvrelay.models.families.nested import nested
from kvrelay.models.naming import Fusion, Naming
from kvrelay.models.rotary_config import with_sections
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.configs import frozen, thawed, whole_config
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.patches import checked_frames, patches_and_grid
from kvrelay.models.vision.threads import spread
from kvrelay.models.vision.tower import Encoder

_LANGUAGE, _VISION, _CODEBOOK = "model.language_model.", "model.visual.", "model.vqmodel."
_PIECE_ROWS = 512  # whose distances to all the codes are held at once
_NORMS = (
    ("post_attention_layernorm", "post_self_attn_layernorm"),
    ("pre_feedforward_layernorm", "post_attention_layernorm"),
    ("post_feedforward_layernorm", "post_mlp_layernorm"),
)


@dataclass(frozen=True)
class GlmImageTower:
    """Each patch of a source picture becomes its nearest code, and then that token's embedding."""

    vision: str
    codebook: str
    embedding_shape: tuple[int, int]
    prefixes = (_VISION, _CODEBOOK)

    def load(self, parts: Parts) -> Encoder:
        from transformers.models.glm_image import configuration_glm_image as configs
        from transformers.models.glm_image import modeling_glm_image as modeling

        config = thawed(self.vision, configs.GlmImageVisionConfig)
        codes = thawed(self.codebook, configs.GlmImageVQVAEConfig)
        model = parts.module(lambda: modeling.GlmImageVisionModel(config), [_VISION])
        quantizer = parts.module(lambda: modeling.GlmImageVQVAE(codes), [_CODEBOOK])
        names = [f"{_LANGUAGE}embed_tokens.weight"]
        embedding = parts.tensor(names, *self.embedding_shape, rows=codes.num_embeddings)

        def embed_codes(states: Tensor) -> Tensor:
            as_picture = states.T[None, :, :, None].to(embedding.dtype)
            return embedding[quantizer.encode(as_picture).image_tokens]

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            frames = checked_frames(tensors, config.in_channels, config.patch_size)
            if len(frames) > 1:
                raise InvalidRequest("This model takes no video.")
            states = model(*patches_and_grid(frames, config.patch_size, 1, 1)).last_hidden_state
            return torch.cat(spread(embed_codes, torch.split(states, _PIECE_ROWS)))

        return encode


def _language(config: ConfigFields) -> DecoderSpec:
    spec = common(config, context_length=131072, partial_rotary=True)
    return replace(
        with_sections(spec, config, default=(8, 12, 12)),
        vocab_size=config.size("vision_vocab_size"),
        input_vocab_size=spec.vocab_size,
        qkv_bias=config.switch("attention_bias", True),
        norms_updates=True,
    )


def glm_image(config: ConfigFields) -> DecoderSpec:
    whole = whole_config(config, "glm_image")
    text = whole.text_config
    configs = frozen(whole.vision_config), frozen(whole.vq_config)
    tower = GlmImageTower(*configs, (text.vocab_size, text.hidden_size))
    halves = ("gate_proj", text.intermediate_size), ("up_proj", text.intermediate_size)
    naming = Naming(_LANGUAGE, renames=_NORMS, fusions=(Fusion("gate_up_proj", halves),))
    return replace(nested(whole, tower, naming, _language), tied_embeddings=False)


FAMILIES = {"GlmImageForConditionalGeneration": glm_image}
