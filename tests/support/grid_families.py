"""Qwen2-VL, Llama 3.2 Vision and GLM-Image as tiny checkpoints."""

import json
from functools import partial

from safetensors.torch import save_file

from kvrelay.core.media_tensors import pack
from kvrelay_router.core.media import MediaFile
from tests.support.preparing import prepare_here
from tests.support.vision_models import (
    FPS,
    TEXT_SHAPE,
    VisionCase,
    attached,
    save_json,
    save_random,
    save_tokenizer,
)

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
GLM_START, GLM_END = "<|dit_token_16384|>", "<|dit_token_16385|>"
GLM_IMAGE = f"{GLM_START}<|image|>{GLM_END}"
GLM_OUTPUTS = 261  # its start and end tokens are the last


def save_qwen(folder, name="Qwen2_5_VL", seed=0, **config):
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    start, end, image, video = save_tokenizer(folder, special, QWEN_IMAGE, QWEN_VIDEO).values()
    encoder = {"depth": 2, "num_heads": 2, "patch_size": 4}
    if name == "Qwen2VL":
        encoder |= {"embed_dim": 32, "hidden_size": 64}
    else:
        encoder |= {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
        encoder |= {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 25}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    model = save_random(
        folder,
        f"{name}ForConditionalGeneration",
        seed,
        text_config=TEXT_SHAPE | {"rope_parameters": rope},
        vision_config=encoder,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        **config,
    )
    sizes = {"patch_size": 4, "min_pixels": 16 * 16, "max_pixels": 48 * 48}
    processor = {"processor_class": f"{name}Processor"}
    images = {"image_processor_type": "Qwen2VLImageProcessor"}
    save_json(folder, preprocessor_config=sizes | images | processor)
    return model


def save_published_qwen(folder):
    """With the flat config of the hub's files."""
    save_qwen(folder, "Qwen2VL", tie_word_embeddings=True)
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config["vision_config"] |= {"in_chans": 3, "spatial_patch_size": 4}
    del config["vision_config"]["rope_parameters"]
    save_json(folder, config=config | TEXT_SHAPE | rope | {"sliding_window": 32768})


def save_qwen_in_newer_names(folder):
    save_file(save_qwen(folder).state_dict(), folder / "model.safetensors", {"format": "pt"})
    sizes = {"size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}, "patch_size": 4}
    videos = {"video_processor_type": "Qwen2VLVideoProcessor", "image_mean": [0.3, 0.5, 0.7]}
    save_json(folder, video_preprocessor_config=sizes | videos)


def save_mllama(folder, seed=0, layers=4, cross_layers=(1, 3), **shape):
    [image] = save_tokenizer(folder, ["<|image|>"], "<|image|>").values()
    encoder = {"hidden_size": 16, "intermediate_size": 24, "attention_heads": 2}
    encoder |= {"num_hidden_layers": 3, "num_global_layers": 1, "image_size": 32, "patch_size": 8}
    encoder |= {"intermediate_layers_indices": [0, 2], "vision_output_dim": 48}
    text = {
        "vocab_size": image,
        "num_hidden_layers": layers,
        "cross_attention_layers": [*cross_layers],
    }
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 64}
    text |= {"rope_parameters": scaling | {"rope_theta": 500.0}}
    model = save_random(
        folder,
        "MllamaForConditionalGeneration",
        seed,
        text_config=TEXT_SHAPE | text | shape,
        vision_config=encoder,
        image_token_index=image,
    )
    for name, parameter in model.named_parameters():
        if name.endswith("_gate"):
            parameter.data += parameter.sign() * 0.5
    model.save_pretrained(folder)
    images = {"image_processor_type": "MllamaImageProcessor", "size": {"height": 32, "width": 32}}
    save_json(folder, preprocessor_config=images | {"processor_class": "MllamaProcessor"})


def save_glm_image(folder, seed=0):
    special = [GLM_START, GLM_END, "<|image|>", "<sop>", "<eop>"]
    start, end, image, *_ = save_tokenizer(folder, special, GLM_IMAGE).values()
    names = {"image_token": "<|image|>", "grid_bos_token": "<sop>", "grid_eos_token": "<eop>"}
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer |= {"bos_token": GLM_START, "extra_special_tokens": names}
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    text = {"vision_vocab_size": GLM_OUTPUTS, "eos_token_id": end}
    encoder = {"depth": 2, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2}
    save_random(
        folder,
        "GlmImageForConditionalGeneration",
        seed,
        text_config=TEXT_SHAPE | text | {"rope_parameters": rope | {"mrope_section": [2, 2, 2]}},
        vision_config=encoder | {"patch_size": 4, "image_size": 32},
        vq_config={"embed_dim": 16, "num_embeddings": 200, "latent_channels": 24},
        image_token_id=image,
        image_start_token_id=start,
        image_end_token_id=end,
    )
    images = {"image_processor_type": "GlmImageImageProcessor", "patch_size": 4}
    images |= {"merge_size": 1, "temporal_patch_size": 1, "min_pixels": 256, "max_pixels": 4096}
    save_json(
        folder,
        tokenizer_config=tokenizer,
        preprocessor_config=images | {"processor_class": "GlmImageProcessor"},
    )


_ALL_FRAMES = {"total_num_frames": 4, "fps": FPS, "frames_indices": [0, 1, 2, 3]}
_qwen = partial(
    VisionCase,
    image=QWEN_IMAGE,
    video=QWEN_VIDEO,
    needs_torchvision=True,
    video_options={"video_metadata": _ALL_FRAMES},
)
CASES = {
    "qwen2-vl": _qwen(save_published_qwen),
    "qwen2.5-vl": _qwen(save_qwen),
    "qwen2.5-vl-newer-names": _qwen(save_qwen_in_newer_names),
    "mllama": VisionCase(save_mllama, "<|image|>", opening="<s>"),
    "glm-image": VisionCase(save_glm_image, GLM_IMAGE),
}


class GridModel:
    """A case, saved, with its pool of processors in this process."""

    def __init__(self, name, folder, **saving):
        from transformers import AutoTokenizer

        self.case, self.folder = CASES[name], folder
        self.case.save(folder, **saving)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.options = {"target_h": 96, "target_w": 160} if name == "glm-image" else {}

    def ids(self, text):
        """Each `@` is a picture, and each `#` a video."""
        return self.tokenizer.encode(self.text(text))

    def text(self, text):
        return text.replace("@", self.case.image).replace("#", self.case.video or "")

    def prepare(self, text, *media, **options):
        """`text` may be ids, and `media` pictures, films, or a processor's tensors."""
        attachments = [
            MediaFile("video" if "video_grid_thw" in each else "image", pack(each), "data", True)
            if isinstance(each, dict)
            else attached(each)
            for each in media
        ]
        if isinstance(text, str):
            text, options = self.ids(text), self.options | options
        return prepare_here(self.folder, text, attachments, options)


def generate(cluster, prompt, new_tokens=12, adapter="", start=None, **sampling):
    sampling = {"temperature": 1.0, "seed": 3} | sampling
    run = partial(start, cluster) if start else cluster.generate
    return run(prompt.tokens, new_tokens, adapter=adapter, media=prompt.media, **sampling)


def largest_error(expected, tokens):
    return max(abs(row[t.id].item() - t.logprob) for row, t in zip(expected, tokens, strict=True))
