"""Builds the vision encoder that a spec describes."""

from collections.abc import Callable
from typing import Any

from kvrelay.loader.weight_loader import WeightLoader
from kvrelay.models.vision.encoders.base import Encode, VisionEncoder
from kvrelay.models.vision.encoders.gemma import load_gemma3, load_gemma4
from kvrelay.models.vision.encoders.glm_image import load_glm_image
from kvrelay.models.vision.encoders.llava import load_llava
from kvrelay.models.vision.encoders.loader import EncoderLoader
from kvrelay.models.vision.encoders.mllama import load_mllama
from kvrelay.models.vision.encoders.pixtral import load_pixtral
from kvrelay.models.vision.encoders.qwen2_vl import load_qwen2_vl
from kvrelay.models.vision.encoders.qwen3_vl import load_qwen3_vl
from kvrelay.models.vision.encoders.smolvlm import load_smolvlm
from kvrelay.models.vision.gemma import Gemma3VisionSpec, Gemma4VisionSpec
from kvrelay.models.vision.glm_image import GlmImageVisionSpec
from kvrelay.models.vision.llava import LlavaVisionSpec
from kvrelay.models.vision.mllama import MllamaVisionSpec
from kvrelay.models.vision.pixtral import PixtralVisionSpec
from kvrelay.models.vision.qwen2_vl import QwenVisionSpec
from kvrelay.models.vision.qwen3_vl import Qwen3VisionSpec
from kvrelay.models.vision.smolvlm import SmolVisionSpec

_ENCODERS: dict[type, Callable[[Any, EncoderLoader], Encode]] = {
    Gemma3VisionSpec: load_gemma3,
    Gemma4VisionSpec: load_gemma4,
    GlmImageVisionSpec: load_glm_image,
    LlavaVisionSpec: load_llava,
    MllamaVisionSpec: load_mllama,
    PixtralVisionSpec: load_pixtral,
    QwenVisionSpec: load_qwen2_vl,
    Qwen3VisionSpec: load_qwen3_vl,
    SmolVisionSpec: load_smolvlm,
}


def load_encoder(loader: WeightLoader) -> VisionEncoder | None:
    """None for a text model, and on every rank but the first."""
    if (spec := loader.spec.vision) is None:
        return None
    if loader.shard.rank > 0:
        for prefix in spec.names.prefixes:
            loader.reader.source.skip(prefix)
        return None
    encoder_loader = EncoderLoader(loader)
    return encoder_loader.encoder(_ENCODERS[type(spec)](spec, encoder_loader))
