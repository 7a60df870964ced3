"""Tiny random vision checkpoints, media for them, and transformers in float32 as the oracle."""

import functools
import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from kvrelay_router.core.media import MediaFile

TEXT_SHAPE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 258,
}
TWIN = "in-transformers"  # a subfolder with the same weights, if transformers has no class for them
FPS = 4


@dataclass(frozen=True)
class VisionCase:
    save: Callable[[Path], object]  # the checkpoint, its tokenizer and its processor's files
    image: str = "<image>"  # what stands for one in a prompt's text
    video: str | None = None
    needs_torchvision: bool = False  # for the oracle
    video_options: Mapping[str, Any] = field(default_factory=dict)  # for the oracle's processor
    opening: str = ""  # of every prompt, where the oracle's processor would add it


def save_tokenizer(
    folder: Path, special: Sequence[str], image: str = "<image>", video: str = "<video>"
) -> dict[str, int]:
    """A token for each byte, then <s>, </s>, <pad> and `special`, whose ids it returns."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<pad>", *special])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}assistant:"
    )
    tokenizer.save_pretrained(folder)
    return {token: backend.token_to_id(token) for token in special}


def save_random(folder: Path, model_class: str, seed: int = 0, **config: Any) -> Any:
    """Weights large enough that each matters, with the pictures' rows as large as the tokens'."""
    import transformers

    torch.manual_seed(seed)
    kind = getattr(transformers, model_class)
    model = kind(kind.config_class(**config))
    for name, parameter in model.named_parameters():
        is_gain = name.endswith("weight") and parameter.dim() == 1
        inputs = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.data.normal_(float(is_gain), min(0.2, 1.6 / inputs**0.5))
    model.save_pretrained(folder)
    return model


def save_json(folder: Path, **files: Mapping[str, Any]) -> None:
    """`preprocessor_config={...}` and the like. Saving a processor could need torchvision."""
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def picture(seed: int, width: int = 70, height: int = 50) -> Image.Image:
    blotches = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def film(seed: int, frames: int = 4, width: int = 64, height: int = 48) -> np.ndarray:
    return np.stack([picture(100 * seed + at, width, height) for at in range(frames)])


def attached(media: Image.Image | np.ndarray) -> MediaFile:
    """A picture or a film, in a file that loses nothing."""
    file = io.BytesIO()
    if isinstance(media, Image.Image):
        media.save(file, "PNG")
        return MediaFile("image", file.getvalue(), "image_data")
    import av

    with av.open(file, "w", format="mov") as container:
        stream = container.add_stream("png", rate=FPS)
        stream.height, stream.width, stream.pix_fmt = *media.shape[1:3], "rgb24"
        for frame in media:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return MediaFile("video", file.getvalue(), "video_data")


@functools.lru_cache(maxsize=2)
def oracle(folder: Path) -> tuple[Any, Any]:
    """Transformers' processor, with the image processor of its Pillow back end, and its model."""
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    folder = folder / TWIN if (folder / TWIN).exists() else folder
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return processor, model.requires_grad_(False)


def processed(folder: Path, text: str, media: Sequence[Any], **video_options: Any) -> Any:
    """What transformers' processor makes of a prompt and its pictures and films."""
    images = [each for each in media if isinstance(each, Image.Image)]
    videos = [each for each in media if isinstance(each, np.ndarray)]
    given = {"images": [images]} if images else {}
    if metadata := video_options.get("video_metadata"):
        video_options["video_metadata"] = [metadata] * len(videos)
    given |= {"videos": videos, **video_options} if videos else {}
    return oracle(folder)[0](text=[text], return_tensors="pt", **given)


@torch.no_grad()
def distributions(folder: Path, inputs: Mapping[str, Any], output: Sequence[int]) -> Any:
    """For each output token, the logprobs of the whole vocabulary at its position."""
    forced = iter(output)
    result = oracle(folder)[1].generate(
        **inputs,
        max_new_tokens=len(output),
        eos_token_id=None,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda batch, tokens: [next(forced)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(result.logits).log_softmax(dim=-1)
