"""Gemma 3 and 4 with their encoders. Within an image, attention may go both ways."""

import json
import math
from dataclasses import dataclass, replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import EncoderNames
from kvrelay.errors import SetupError
from kvrelay.models.vision.common import axial_rope, encoder_fields
from kvrelay.models.vision.language_model import with_encoder

_TOWER = ("vision_tower.", "model.vision_tower.")
_GEMMA3_NAMES = EncoderNames(
    backbone=(*(f"{prefix}vision_model." for prefix in _TOWER), *_TOWER),
    projector=("multi_modal_projector.", "model.multi_modal_projector."),
)
_GEMMA4_NAMES = EncoderNames(_TOWER[::-1], projector=("model.embed_vision.", "embed_vision."))
_AUDIO = r"^(model\.)?(audio_tower|embed_audio)\."
_MAX_SOFT_TOKENS = 1120  # the most that Gemma 4's processor can be set to give an image


@dataclass(frozen=True)
class Gemma3VisionSpec(VisionSpec):
    pool_side: int  # of the squares of patches that become one row
    hidden_size: int  # the decoder's


@dataclass(frozen=True)
class Gemma4VisionSpec(VisionSpec):
    hidden_size: int  # the decoder's


def gemma3_vision(config: ConfigFields) -> DecoderSpec:
    config.skip("image_token_index", "boi_token_index", "eoi_token_index")
    vision = config.within("vision_config")
    vision.require(model_type="siglip_vision_model")
    vision.skip("vision_use_head")  # its output is never used
    fields = encoder_fields(
        vision,
        model_type="siglip_vision_model",
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
        num_channels=3,
        image_size=224,
        patch_size=16,
        hidden_act="gelu_pytorch_tanh",
        layer_norm_eps=1e-6,
    )
    rows, side = (
        config.size("mm_tokens_per_image", 256),
        fields["image_size"] // fields["patch_size"],
    )
    pool_side = side // math.isqrt(rows)
    if not pool_side or (side // pool_side) ** 2 != rows:
        raise config.unsupported("mm_tokens_per_image", "only a square that the patches pool into")
    hidden_size = config.within("text_config").size("hidden_size", 2304)
    backbone = json.dumps(fields, sort_keys=True)
    spec = with_encoder(config, Gemma3VisionSpec(backbone, _GEMMA3_NAMES, pool_side, hidden_size))
    return _seeing_whole_images(spec, rows, only_in_windows=False)


def gemma4_vision(config: ConfigFields) -> DecoderSpec:
    if config.values.get("vision_config") is None:
        raise SetupError("config.json has no vision_config: pass --language-model-only.")
    config.skip("audio_config", "eoa_token_index", "vision_soft_tokens_per_image")
    vision, text = config.within("vision_config"), config.within("text_config")
    # Transformers ignores these. The processor sets the lengths.
    vision.skip("default_output_length", "image_seq_length", "video_seq_length")
    vision.skip("global_head_dim", "max_position_embeddings", "attention_bias")
    fields = axial_rope(vision, theta=100) | encoder_fields(
        vision,
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=16,
        num_attention_heads=12,
        num_key_value_heads=12,
        head_dim=64,
        hidden_activation="gelu_pytorch_tanh",
        rms_norm_eps=1e-6,
        pooling_kernel_size=3,
        patch_size=16,
        position_embedding_size=10240,
        use_clipped_linears=False,
        standardize=False,
    )
    if fields["num_key_value_heads"] != fields["num_attention_heads"]:
        raise vision.unsupported("num_key_value_heads", "only one equal to num_attention_heads")
    backbone = json.dumps(fields | {"model_type": "gemma4_vision"}, sort_keys=True)
    encoder = Gemma4VisionSpec(backbone, _GEMMA4_NAMES, text.size("hidden_size"))
    spec = with_encoder(config, encoder, unused=(_AUDIO,))
    if not 0 <= (pad_token := text.of_type("pad_token_id", 0)) < spec.vocab_size:
        raise text.unsupported("pad_token_id", "only a token of the vocabulary")
    spec = replace(spec, per_layer_media_token=pad_token)
    if text.values.get("use_bidirectional_attention") != "vision":
        return spec
    return _seeing_whole_images(spec, _MAX_SOFT_TOKENS, only_in_windows=True)


def _seeing_whole_images(spec: DecoderSpec, max_rows: int, only_in_windows: bool) -> DecoderSpec:
    attentions = tuple(
        replace(block, sees_whole_images=True)
        if isinstance(block, SelfAttentionSpec) and (block.window or not only_in_windows)
        else block
        for block in spec.attentions
    )
    return replace(spec, attentions=attentions, max_bidirectional_rows=max_rows)
