"""Configs in the forms that published vision models have, abridged by hand and not downloaded."""

from typing import NamedTuple

CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
CLIP |= {"image_size": 336, "patch_size": 14, "num_hidden_layers": 24, "num_attention_heads": 16}
CLIP |= {"projection_dim": 768, "vocab_size": 32000}
SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304}
SIGLIP |= {"image_size": 384, "patch_size": 14, "num_hidden_layers": 27, "num_attention_heads": 16}
CROPPED = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
CROPPED |= {"do_center_crop": True, "resample": 3} | CLIP_COLOURS
SQUASHED = {"size": {"height": 384, "width": 384}, "resample": 3} | HALVES
FIVE_GRIDS = {
    "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
}
ALL_GRIDS = {"image_grid_pinpoints": [[384 * y, 384 * x] for y in range(1, 7) for x in range(1, 7)]}
# Older releases of transformers wrote every field into a nested config.
EVERY_FIELD = {"_name_or_path": "", "architectures": None, "add_cross_attention": False}
EVERY_FIELD |= {"is_decoder": False, "pruned_heads": {}, "torch_dtype": None, "max_length": 20}
EVERY_FIELD |= {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "tie_word_embeddings": True}

VICUNA = {"model_type": "llama", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
VICUNA |= {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float16", "vocab_size": 32064}
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "vocab_size": 32000, "rope_scaling": None}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
QWEN_7B |= {"max_position_embeddings": 32768, "max_window_layers": 28, "rope_theta": 1e6}
QWEN_7B |= {"use_sliding_window": False, "sliding_window": 32768, "rms_norm_eps": 1e-6}
QWEN_VL = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
QWEN_VL |= {"image_token_id": 151655, "video_token_id": 151656, "vision_token_id": 151654}
QWEN_PIXELS = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
QWEN_PIXELS |= {"temporal_patch_size": 2} | CLIP_COLOURS
QWEN_WINDOWS = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
QWEN_WINDOWS |= {"in_chans": 3, "out_hidden_size": 3584, "spatial_patch_size": 14}
QWEN_WINDOWS |= {"window_size": 112, "tokens_per_second": 2}
TRAINED = {"mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2, "use_mm_proj": True}
TRAINED |= {"mm_use_im_patch_token": False, "mm_use_im_start_end": False, "mm_projector_lr": None}
TRAINED |= {"mm_vision_select_feature": "patch", "mm_vision_tower": "tower", "mm_hidden_size": 1024}
TRAINED |= {"tokenizer_model_max_length": 4096, "tokenizer_padding_side": "right"}
UNPADDED = {"mm_patch_merge_type": "spatial_unpad", "mm_resampler_type": None}
UNPADDED |= {"image_crop_resolution": 224, "unfreeze_mm_vision_tower": True}
CLIP_TOWER = (
    {"model_type": "clip", "vision_config": EVERY_FIELD | CLIP, "vision_config_dict": CLIP},
    {"feature_extractor_type": "CLIPFeatureExtractor", "size": 336, "crop_size": 336, "resample": 3}
    | {"do_center_crop": True}
    | CLIP_COLOURS,
)
SIGLIP_TOWER = (
    {"model_type": "siglip", "vision_config": SIGLIP},
    {"image_processor_type": "SiglipImageProcessor"} | SQUASHED,
)


class Published(NamedTuple):
    config: dict
    processor: dict
    picture_tokens: int  # at 640 x 480
    video_tokens: int = 0  # for four such frames
    encoder: dict | None = None  # the config of the model that `mm_vision_tower` names


def _named(name, model_type, **config):
    return {"architectures": [name], "model_type": model_type, **config}


def _converted(name, model_type, **config):
    return _named(f"{name}ForConditionalGeneration", model_type, ignore_index=-100, **config)


def _original(name, model_type, encoder, *tokens, **config):
    config = _named(f"Llava{name}ForCausalLM", model_type, **TRAINED | config)
    return Published(config, encoder[1], *tokens, encoder=encoder[0])


def _images(name, settings):
    return {"image_processor_type": f"{name}ImageProcessor", **settings}


PUBLISHED = {
    "llava-1.5-7b-hf": Published(
        _converted("Llava", "llava", text_config=VICUNA, vision_config=CLIP, vocab_size=32064),
        _images("CLIP", CROPPED),
        576,
    ),
    "LLaVA-NeXT-Video-7B-hf": Published(
        _converted(
            "LlavaNextVideo",
            "llava_next_video",
            text_config=VICUNA | {"rope_scaling": {"factor": 2.5, "type": "linear"}},
            vision_config=CLIP,
            use_image_newline_parameter=True,
            **FIVE_GRIDS,
        ),
        _images("LlavaNext", CROPPED | FIVE_GRIDS | {"aspect_ratio_setting": "anyres"}),
        2340,
        4 * 144,
    ),
    "llava-onevision-qwen2-7b-ov-hf": Published(
        _converted(
            "LlavaOnevision",
            "llava_onevision",
            text_config=QWEN_7B | {"model_type": "qwen2"},
            vision_config=SIGLIP | {"num_hidden_layers": 26, "vision_use_head": False},
            vision_aspect_ratio="anyres_max_9",
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
            **ALL_GRIDS,
        ),
        _images("LlavaOnevision", SQUASHED | ALL_GRIDS | {"do_pad": True}),
        2929,
        4 * 196 + 1,
    ),
    "llava-v1.5-7b": _original(
        "Llama", "llava", CLIP_TOWER, 576, 4 * 144, image_aspect_ratio="pad", **LLAMA_7B
    ),
    "llava-v1.6-mistral-7b": _original(
        "Mistral",
        "llava_mistral",
        CLIP_TOWER,
        2340,
        4 * 144 + 1,
        image_aspect_ratio="anyres",
        sliding_window=None,
        **LLAMA_7B | UNPADDED | FIVE_GRIDS,
    ),
    "LLaVA-Video-7B-Qwen2": _original(
        "Qwen",
        "llava",
        SIGLIP_TOWER,
        2929,
        4 * 14 * 15,
        image_aspect_ratio="anyres_max_9",
        mm_newline_position="grid",
        mm_spatial_pool_mode="bilinear",
        add_faster_video=False,
        text_config={"model_type": "llama"},
        vision_config=CLIP,  # not its tower's
        **QWEN_7B | UNPADDED | ALL_GRIDS,
    ),
    "pixtral-12b": Published(
        _converted(
            "Llava",
            "llava",
            text_config={"model_type": "mistral", "hidden_size": 5120, "head_dim": 128}
            | {"is_composition": True, "sliding_window": None, "vocab_size": 131072},
            vision_config={"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu"}
            | {"is_composition": True, "rope_theta": 1e4, "tie_word_embeddings": False},
            image_seq_length=1,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        ),
        _images("Pixtral", {"size": {"longest_edge": 1024}} | CLIP_COLOURS)
        | {"patch_size": {"height": 16, "width": 16}},
        30 * 41,
    ),
    "Qwen2-VL-7B-Instruct": Published(
        _converted(
            "Qwen2VL",
            "qwen2_vl",
            vision_config={"embed_dim": 1280, "in_chans": 3, "spatial_patch_size": 14},
            **QWEN_7B | QWEN_VL,
        ),
        _images("Qwen2VL", QWEN_PIXELS),
        17 * 23,
        2 * 17 * 23,
    ),
    "Qwen2.5-VL-7B-Instruct, quantized or tuned": Published(
        _converted(
            "Qwen2_5_VL",
            "qwen2_5_vl",
            vision_config=QWEN_WINDOWS | {"model_type": "qwen2_5_vl"},
            **QWEN_7B | QWEN_VL,
        ),
        # Transformers no longer has a class of this name.
        _images("Qwen2_5_VL", QWEN_PIXELS | {"size": {"min_pixels": 3136, "max_pixels": 12845056}}),
        17 * 23,
        2 * 17 * 23,
    ),
    "Llama-3.2-11B-Vision-Instruct": Published(
        _converted(
            "Mllama",
            "mllama",
            text_config=EVERY_FIELD
            | {"model_type": "mllama_text_model", "tie_word_embeddings": False, "dropout": 0}
            | {"eos_token_id": [128001, 128008, 128009], "rope_theta": 5e5}
            | {
                "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
                | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
            vision_config=EVERY_FIELD | {"model_type": "mllama_vision_model", "image_size": 560},
        ),
        _images("Mllama", {"size": {"height": 560, "width": 560}, "resample": 2} | CLIP_COLOURS),
        1,
    ),
}
