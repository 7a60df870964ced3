"""Qwen3-VL, Qwen3.5 and Qwen3.6: one encoder, and interleaved M-RoPE.

Qwen3-VL also has DeepStack: features from within the encoder are added after the first layers.
"""

import json
from dataclasses import dataclass, replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.rope import with_interleaved_sections
from kvrelay.config.weight_names import EncoderNames
from kvrelay.errors import SetupError
from kvrelay.models.vision.common import axial_rope, encoder_fields
from kvrelay.models.vision.language_model import with_encoder

_NAMES = EncoderNames(backbone=("model.visual.", "visual."))
_DEEPSTACK = "deepstack_visual_indexes"


@dataclass(frozen=True)
class Qwen3VisionSpec(VisionSpec):
    pass


def qwen3_vl(config: ConfigFields) -> DecoderSpec:
    taps = config.within("vision_config").of_type(_DEEPSTACK, [8, 16, 24])
    return _qwen(config, taps, sections=(24, 20, 20))


def qwen3_5_vl(config: ConfigFields) -> DecoderSpec:
    config.within("vision_config").forbid(_DEEPSTACK)
    return _qwen(config, [], sections=(11, 11, 10))


def _qwen(config: ConfigFields, taps: list[int], sections: tuple[int, ...]) -> DecoderSpec:
    """`taps` are the encoder's layers that DeepStack reads."""
    vision = config.within("vision_config")
    vision.skip(_DEEPSTACK)
    fields = axial_rope(vision, theta=1e4) | encoder_fields(
        vision,
        depth=27,
        hidden_size=1152,
        hidden_act="gelu_pytorch_tanh",
        intermediate_size=4304,
        num_heads=16,
        in_channels=3,
        patch_size=16,
        spatial_merge_size=2,
        temporal_patch_size=2,
        out_hidden_size=3584,
        num_position_embeddings=2304,
    )
    fields |= {_DEEPSTACK: taps, "model_type": "qwen3_vl_vision"}
    spec = with_encoder(config, Qwen3VisionSpec(json.dumps(fields, sort_keys=True), _NAMES))
    if fields["out_hidden_size"] != spec.hidden_size:
        raise vision.unsupported("out_hidden_size", "only the language model's hidden_size")
    tapped = [layer for layer in range(fields["depth"]) if layer in taps]
    if len(tapped) != len(taps):
        raise SetupError(f"{_DEEPSTACK} in config.json must be distinct layers of the encoder.")
    spec = with_interleaved_sections(spec, config.within("text_config"), sections)
    return replace(spec, deepstack_layers=len(taps))
