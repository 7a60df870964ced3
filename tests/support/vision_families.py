"""SmolVLM, LLaVA and Pixtral as tiny checkpoints."""

import json
from functools import partial

from safetensors.torch import save_file

from tests.support.original_llava import save_original
from tests.support.vision_models import (
    TEXT_SHAPE,
    VisionCase,
    save_json,
    save_random,
    save_tokenizer,
)

TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3}
TOWER |= {"num_attention_heads": 3, "image_size": 32, "patch_size": 8}
CLIP = TOWER | {"model_type": "clip_vision_model"}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "patch_size": 6}  # 5 a side, and a rest
SHORT_SIDE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
SQUASHED = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96], [96, 96]]


def save_smolvlm(folder, name="Idefics3", seed=0, **encoder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    ids = save_tokenizer(folder, [*special, *tiles])
    save_random(
        folder,
        f"{name}ForConditionalGeneration",
        seed,
        text_config=TEXT_SHAPE | {"model_type": "llama"},
        vision_config=TOWER | encoder,
        image_token_id=ids["<image>"],
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = {"processor_class": "Idefics3Processor"}  # SmolVLM's own needs num2words
    save_json(
        folder,
        preprocessor_config=sizes | processor | {"image_processor_type": f"{name}ImageProcessor"},
        processor_config=processor | {"image_seq_len": 4},
    )
    return folder


def save_llava(folder, name, text, encoder, images, videos=None, seed=0, **config):
    ids = save_tokenizer(folder, ["<image>", "<video>"])
    has_class_row = encoder["model_type"] == "clip_vision_model"
    strategy = {"vision_feature_select_strategy": "default" if has_class_row else "full"}
    config = strategy | config | ({"video_token_index": ids["<video>"]} if videos else {})
    grids = {} if name == "Llava" else {"image_grid_pinpoints": GRIDS}
    model = save_random(
        folder,
        f"{name}ForConditionalGeneration",
        seed,
        text_config=TEXT_SHAPE | {"model_type": text},
        vision_config=encoder,
        image_token_index=ids["<image>"],
        **grids | config,
    )
    counts = {
        "patch_size": encoder["patch_size"],
        "num_additional_image_tokens": int(has_class_row),
    }
    if name == "LlavaOnevision":
        counts = {"num_image_tokens": 25, "vision_aspect_ratio": config["vision_aspect_ratio"]}
    processor = {"processor_class": f"{name}Processor"}
    save_json(
        folder,
        preprocessor_config=images | grids | processor,
        processor_config=processor | counts | {key: config[key] for key in strategy},
        **{"video_preprocessor_config": videos | processor} if videos else {},
    )
    return model


def _images(kind, sizes, **options):
    return {"image_processor_type": f"{kind}ImageProcessor", **sizes, **options}


def _videos(kind, sizes):
    return {"video_processor_type": f"{kind}VideoProcessor", **sizes}


_llava = partial(save_llava, name="Llava", text="llama", encoder=CLIP)
_next = partial(
    save_llava,
    name="LlavaNext",
    text="mistral",
    encoder=CLIP,
    images=_images("LlavaNext", SHORT_SIDE),
)
_next_video = partial(
    _next, name="LlavaNextVideo", text="llama", videos=_videos("LlavaNextVideo", SHORT_SIDE)
)
_onevision = partial(
    save_llava,
    name="LlavaOnevision",
    text="qwen2",
    encoder=SIGLIP | {"vision_use_head": False},
    images=_images("LlavaOnevision", SQUASHED),
    videos=_videos("LlavaOnevision", SQUASHED),
    vision_aspect_ratio="anyres_max_3",
)


def save_pixtral(folder, name="Llava", merge=1):
    ids = save_tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], image="[IMG]")
    own = {"spatial_merge_size": merge} if merge > 1 else {"vision_feature_select_strategy": "full"}
    save_random(
        folder,
        f"{name}ForConditionalGeneration",
        text_config=TEXT_SHAPE | {"model_type": "mistral", "head_dim": 24},
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        image_token_index=ids["[IMG]"],
        vision_feature_layer=-1,
        **own,
    )
    processor = {"processor_class": "PixtralProcessor"}
    sizes = {"size": {"longest_edge": 64}, "patch_size": {"height": 8, "width": 8}}
    save_json(
        folder,
        preprocessor_config=_images("Pixtral", sizes) | processor,
        processor_config=processor | {"patch_size": 8, "spatial_merge_size": merge},
    )


def in_newer_names(folder):
    """As transformers 5 holds a model in memory, and without the fields that have its defaults."""
    model = _llava(folder, images=_images("CLIP", SHORT_SIDE), vision_feature_layer=[1, -1])
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] = TEXT_SHAPE
    save_json(folder, config=config)


_ANYRES = {"image_grid_pinpoints": GRIDS, "mm_patch_merge_type": "spatial_unpad"}
_WITH_VIDEO = {"video": "<video>", "needs_torchvision": True}
CASES = {
    "idefics3": VisionCase(save_smolvlm),
    "smolvlm": VisionCase(partial(save_smolvlm, name="SmolVLM")),
    "llava": VisionCase(partial(_llava, images=_images("CLIP", SHORT_SIDE))),
    "llava-newer-names": VisionCase(in_newer_names),
    "llava-class-row": VisionCase(
        partial(_llava, images=_images("CLIP", SHORT_SIDE), vision_feature_select_strategy="full")
    ),
    "llava-siglip": VisionCase(
        partial(_llava, text="qwen2", encoder=SIGLIP, images=_images("Siglip", SQUASHED))
    ),
    "llava-next": VisionCase(_next),
    "llava-next-video": VisionCase(_next_video, **_WITH_VIDEO),
    "llava-next-video-conv": VisionCase(
        partial(_next_video, spatial_pool_mode="conv"), **_WITH_VIDEO
    ),
    "llava-onevision": VisionCase(_onevision, **_WITH_VIDEO),
    "original-llama": VisionCase(
        partial(
            save_original,
            save_twin=partial(_llava, images=_images("Llava", SHORT_SIDE, do_pad=True)),
            architecture="LlavaLlamaForCausalLM",
            holds_encoder=False,
            image_aspect_ratio="pad",
        )
    ),
    "original-mistral": VisionCase(
        partial(
            save_original,
            save_twin=_next,
            architecture="LlavaMistralForCausalLM",
            image_aspect_ratio="anyres",
            **_ANYRES,
        )
    ),
    "original-qwen": VisionCase(
        partial(
            save_original,
            save_twin=_onevision,
            architecture="LlavaQwenForCausalLM",
            image_aspect_ratio="anyres_max_3",
            mm_spatial_pool_mode="bilinear",
            **_ANYRES,
        ),
        **_WITH_VIDEO,
    ),
    "original-video": VisionCase(
        partial(
            save_original,
            save_twin=_next_video,
            architecture="LlavaLlamaForCausalLM",
            image_aspect_ratio="anyres",
            mm_resampler_type="spatial_pool",
            mm_spatial_pool_mode="average",
            **_ANYRES,
        ),
        **_WITH_VIDEO,
    ),
    "original-vid": VisionCase(
        partial(
            save_original,
            save_twin=partial(_next_video, spatial_pool_mode="max"),
            architecture="LlavaVidForCausalLM",
            image_aspect_ratio="anyres",
            mm_spatial_pool_mode="max",
            **_ANYRES,
        ),
        **_WITH_VIDEO,
    ),
    "pixtral": VisionCase(save_pixtral, "[IMG]", needs_torchvision=True),
    "mistral3": VisionCase(
        partial(save_pixtral, name="Mistral3", merge=2), "[IMG]", needs_torchvision=True
    ),
}
