"""Which models take media. The router reads this, so it loads no family and no decoder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kvrelay.config.hf_config import read_optional_json
from kvrelay_router.core.media import Modality


@dataclass(frozen=True, slots=True)
class MediaSupport:
    family: str  # `module:class`, in `kvrelay_router.multimodal.preprocess.families`
    placeholders: Mapping[Modality, str]  # the kinds it takes, and what stands for one item in text
    options: tuple[str, ...] = ()  # that the family reads, besides those of video
    new_tokens: tuple[str, ...] = ()  # special tokens to add, in order, if the tokenizer lacks them
    makes_images: bool = False  # its output is image codes, and every prompt is to be prepared
    # What the processor writes on each side of an image: a pattern for the image, and that text.
    # It is added before tokenizing, because it merges with the text beside it.
    margin: tuple[str, str] | None = None

    def with_margins(self, text: str) -> str:
        if self.margin is None:
            return text
        image, margin = self.margin
        return re.sub(image, lambda found: margin + found[0] + margin, text)


_QWEN: Mapping[Modality, str] = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}
_GLM_IMAGE: Mapping[Modality, str] = {"image": "<|dit_token_16384|><|image|><|dit_token_16385|>"}
_LLAVA: Mapping[Modality, str] = {"image": "<image>", "video": "<video>"}
_PIXTRAL = MediaSupport("pixtral:Pixtral", {"image": "[IMG]"})
_QWEN3 = MediaSupport("qwen3_vl:Qwen3VL", _QWEN, ("max_pixels",))
_BY_MODEL_TYPE: dict[str, MediaSupport] = {
    "gemma3": MediaSupport(
        "gemma3:Gemma3",
        {"image": "<start_of_image>"},
        margin=("<start_of_image>(?!<image_soft_token>)", "\n\n"),
    ),
    "gemma4": MediaSupport(
        "gemma4:Gemma4", {"image": "<|image|>", "video": "<|video|>"}, new_tokens=("<|video|>",)
    ),
    "llava": MediaSupport("llava:Llava", {"image": "<image>"}),
    "llava_next": MediaSupport("llava:Llava", {"image": "<image>"}),
    "llava_next_video": MediaSupport("llava:Llava", _LLAVA),
    "llava_onevision": MediaSupport("llava:Llava", _LLAVA),
    "mistral3": _PIXTRAL,
    "idefics3": MediaSupport("idefics3:Idefics3", {"image": "<image>"}),
    "smolvlm": MediaSupport("idefics3:Idefics3", {"image": "<image>"}),
    "qwen2_vl": MediaSupport("qwen_vl:Qwen2VL", _QWEN, ("max_pixels",)),
    "qwen2_5_vl": MediaSupport("qwen_vl:Qwen25VL", _QWEN, ("max_pixels",)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "mllama": MediaSupport("mllama:Mllama", {"image": "<|image|>"}),
    "glm_image": MediaSupport(
        "glm_image:GlmImage", _GLM_IMAGE, ("target_h", "target_w"), makes_images=True
    ),
}
# These win, for layouts that share a model type.
_BY_ARCHITECTURE = dict.fromkeys(
    (f"Llava{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen", "Vid")),
    MediaSupport("llava:OriginalLlava", _LLAVA, new_tokens=tuple(_LLAVA.values())),
)


def media_support(folder: Path) -> MediaSupport | None:
    """None for a model that takes only text."""
    config = read_optional_json(folder / "config.json")
    if (config.get("vision_config") or {}).get("model_type") == "pixtral":
        return _PIXTRAL
    architecture = (config.get("architectures") or [""])[0]
    return _BY_ARCHITECTURE.get(architecture) or _BY_MODEL_TYPE.get(config.get("model_type", ""))
