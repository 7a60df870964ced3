"""Qwen3-VL, Qwen3.5, Gemma 3 and Gemma 4 as tiny checkpoints."""

import json
from functools import partial

from tests.support.grid_families import QWEN_IMAGE, QWEN_VIDEO
from tests.support.hybrid_families import DELTA_NET
from tests.support.vision_families import SIGLIP
from tests.support.vision_models import (
    FPS,
    TEXT_SHAPE,
    VisionCase,
    save_json,
    save_random,
    save_tokenizer,
)

WINDOW = 24  # shorter than any image of Gemma's


def save_qwen3(folder, name, deepstack=None, **text):
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    start, end, image, video = save_tokenizer(folder, special, QWEN_IMAGE, QWEN_VIDEO).values()
    encoder = {"depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
    encoder |= {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [4, 3, 1]}
    shape = TEXT_SHAPE | {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": rope}
    if not deepstack:
        shape |= DELTA_NET | {"head_dim": 32}
        rope["partial_rotary_factor"] = 0.5
    save_random(
        folder,
        f"{name}ForConditionalGeneration",
        text_config=shape | text,
        vision_config=encoder | ({"deepstack_visual_indexes": deepstack} if deepstack else {}),
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    shared = {"patch_size": 4, "processor_class": "Qwen3VLProcessor"}
    images = {"size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}}
    videos = {"size": {"shortest_edge": 16 * 16, "longest_edge": 4 * 40 * 40}}
    save_json(
        folder,
        preprocessor_config=shared | images | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        video_preprocessor_config=shared
        | videos
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    )


def _save_named_tokens(folder, names, image, video):
    ids = save_tokenizer(folder, list(names.values()), image, video)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    save_json(folder, tokenizer_config=config | {"extra_special_tokens": names})
    return {f"{name}_id": ids[token] for name, token in names.items()}


def _layers(*kinds):
    layer_types = [f"{kind}_attention" for kind in kinds]
    return {"layer_types": layer_types, "num_hidden_layers": len(kinds), "sliding_window": WINDOW}


def save_gemma3(folder):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    names |= {"image_token": "<image_soft_token>"}
    ids = _save_named_tokens(folder, names, "<start_of_image>", "")
    text = _layers("sliding", "full", "sliding") | {"head_dim": 16, "query_pre_attn_scalar": 64}
    save_random(
        folder,
        "Gemma3ForConditionalGeneration",
        text_config=TEXT_SHAPE | text,
        vision_config=SIGLIP | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=36,
        **{name.replace("_id", "_index"): token for name, token in ids.items()},
    )
    processor = {"processor_class": "Gemma3Processor"}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}}
    save_json(
        folder,
        preprocessor_config=processor | images,
        processor_config=processor | {"image_seq_length": 36},
    )


def save_gemma4(folder, encoder, audio=None, **text):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"video_token": "<|video|>", "audio_token": "<|audio|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    ids = _save_named_tokens(folder, names, "<|image|>", "<|video|>")
    shape = {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 384}
    tower = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8}
    tower |= {"num_attention_heads": 3, "num_key_value_heads": 3, "position_embedding_size": 64}
    sizes = {"patch_size": 4, "pooling_kernel_size": 2}
    model = save_random(
        folder,
        "Gemma4ForConditionalGeneration",
        text_config=TEXT_SHAPE | shape | text,
        vision_config=tower | sizes | encoder,
        audio_config=audio,
        **ids,
    )
    # Scores are not divided by the root of the head's size, which small gains make up for.
    draws = {"q_norm.weight": (0.4, 0.1), "std_bias": (0, 3), "std_scale": (1, 0.4)}
    draws |= {"_min": (-1.5, 0.2), "_max": (1.5, 0.2), "layer_scalar": (0.7, 0.1)}
    for name, tensor in model.state_dict().items():
        for ending, (mean, deviation) in draws.items():
            if name.endswith(ending):
                tensor.normal_(mean, deviation)
    model.save_pretrained(folder)
    sizes["max_soft_tokens"] = 70
    processor = {
        "processor_class": "Gemma4Processor",
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "image_processor": sizes | {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": sizes
        | {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 4},
    }
    save_json(folder, processor_config=processor)


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_AUDIO |= {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]}
_TIMED = {"video_metadata": {"total_num_frames": 4, "fps": FPS, "frames_indices": [0, 1, 2, 3]}}
_video_case = partial(VisionCase, needs_torchvision=True, video_options=_TIMED)
_qwen = partial(_video_case, image=QWEN_IMAGE, video=QWEN_VIDEO)
_gemma4 = partial(_video_case, image="<|image|>", video="<|video|>")
CASES = {
    "qwen3-vl": _qwen(partial(save_qwen3, name="Qwen3VL", deepstack=[0, 1])),
    "qwen3-vl-moe": _qwen(partial(save_qwen3, name="Qwen3VLMoe", deepstack=[1], **_EXPERTS)),
    "qwen3.5": _qwen(partial(save_qwen3, name="Qwen3_5")),
    "qwen3.5-moe": _qwen(
        partial(save_qwen3, name="Qwen3_5Moe", shared_expert_intermediate_size=24, **_EXPERTS)
    ),
    "gemma3": VisionCase(save_gemma3, "<start_of_image>"),
    "gemma4": _gemma4(
        partial(
            save_gemma4,
            encoder={"standardize": True},
            use_bidirectional_attention="vision",
            hidden_size_per_layer_input=0,
            **_layers("sliding", "full", "sliding", "full"),
        )
    ),
    # As the small sizes are: causal, with per-layer inputs, shared KV and an audio encoder.
    "gemma4-per-layer": _gemma4(
        partial(
            save_gemma4,
            encoder={"use_clipped_linears": True},
            audio=_AUDIO,
            hidden_size_per_layer_input=10,
            num_kv_shared_layers=2,
            **_layers("sliding", "full", "sliding", "full"),
        )
    ),
}
