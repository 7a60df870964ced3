"""LLaVA's configs as they are published, and the arrangements that transformers has no twin for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_rank
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.models.registry import decoder_spec
from kvrelay.models.vision.encoders.llava_rows import (
    count_image_rows,
    count_video_rows,
    image_rows,
    video_rows,
)
from kvrelay.models.vision.llava_tiling import LlavaTiling
from tests.support.preparing import prepare_here
from tests.support.quantized_checkpoints import change_config
from tests.support.vision_families import CASES
from tests.support.vision_models import TEXT_SHAPE, attached, oracle, picture, processed, save_json

SIGLIP = {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14}
ORIGINAL = TEXT_SHAPE | {
    "architectures": ["LlavaQwenForCausalLM"],
    "vision_config": SIGLIP | {"num_hidden_layers": 27},
    "mm_projector_type": "mlp2x_gelu",
    "mm_patch_merge_type": "spatial_unpad",
    "image_aspect_ratio": "anyres_max_9",
    "image_grid_pinpoints": "(1x1),...,(6x6)",
}
NEWLINE = torch.tensor([-1.0])


def test_a_nested_config_has_transformers_defaults():
    text = {"model_type": "llama", "max_position_embeddings": 4096, "vocab_size": 32064}
    spec = decoder_spec({"architectures": ["LlavaForConditionalGeneration"], "text_config": text})
    assert (spec.hidden_size, spec.mlp_size, spec.layers, spec.kv_heads) == (4096, 11008, 32, 32)
    assert (spec.vision.depths, count_image_rows(spec.vision.tiling, 1, None)) == ((23,), 576)


def test_an_original_onevision_has_the_rows_of_the_converted_one():
    converted = decoder_spec({"architectures": ["LlavaOnevisionForConditionalGeneration"]}).vision
    original = decoder_spec(ORIGINAL).vision
    assert (original.tiling, original.depths) == (converted.tiling, converted.depths)


@pytest.mark.parametrize(
    "fields",
    [
        {"mm_projector_type": "pooler"},
        {"mm_patch_merge_type": "spatial_maxpool2x2"},
        {"mm_resampler_type": "perceiver"},
        {"mm_vision_select_feature": "slicefour_patch"},
        {"mm_use_im_start_end": True},
        {"add_faster_video": True},
        {"image_grid_pinpoints": [[100, 384]]},
    ],
    ids=str,
)
def test_a_setting_that_is_not_supported_is_named(fields):
    with pytest.raises(SetupError, match=next(iter(fields))):
        decoder_spec(ORIGINAL | fields)


def test_an_override_that_the_router_would_miss_is_refused(tmp_path):
    CASES["original-llama"].save(tmp_path)
    overrides = json.dumps({"image_aspect_ratio": "square"})
    with pytest.raises(SetupError, match=r"Set image_aspect_ratio in config\.json"):
        EngineConfig(tmp_path, EngineSettings(), overrides=overrides).spec()


@pytest.mark.parametrize(
    ("merge", "expected"),
    [("flat", [4, 5, 6, 7, 8, 9, 10, 11]), ("spatial", [4, 5, 8, 9, 6, 7, 10, 11])],
)
def test_tiles_side_by_side_follow_the_whole_image(merge, expected):
    tiling = LlavaTiling(tile=8, side=2, grids=((8, 16),), merge=merge)
    arranged = image_rows(tiling, torch.arange(12.0).view(3, 4, 1), NEWLINE, [8, 16])
    assert arranged.flatten().tolist() == [0, 1, 2, 3, *expected]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("frame", [0, 1, 2, 3, -1, 4, 5, 6, 7, -1]),
        ("grid", [0, 1, -1, 2, 3, -1, 4, 5, -1, 6, 7, -1]),
    ],
)
def test_a_newline_ends_each_frame_or_each_line(place, expected):
    tiling = LlavaTiling(tile=8, side=3, pool="bilinear", video_newlines=place)
    assert (
        video_rows(tiling, torch.arange(8.0).view(2, 4, 1), NEWLINE).flatten().tolist() == expected
    )
    assert count_video_rows(tiling, 2) == len(expected)


def test_images_of_any_shape_get_transformers_count(tmp_path):
    CASES["llava-next"].save(tmp_path)
    media = [picture(1, *size) for size in [(4, 4), (900, 5), (5, 900), (33, 97), (96, 96)]]
    text = "<image>," * len(media)
    tokens = oracle(tmp_path)[0].tokenizer.encode(text)
    prompt = prepare_here(tmp_path, tokens, [attached(each) for each in media])
    assert prompt.tokens == processed(tmp_path, text, media)["input_ids"][0].tolist()


def test_a_strip_too_long_to_pad_is_refused(tmp_path):
    CASES["original-llama"].save(tmp_path)
    with pytest.raises(InvalidRequest, match="too long"):
        prepare_here(tmp_path, [259], [attached(picture(1, 12_000, 100))])


def test_a_linear_projector_is_one_product(tmp_path):
    CASES["original-llama"].save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    save_json(tmp_path, config=config | {"mm_projector_type": "linear"})
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name.replace("projector.0", "projector"): x for name, x in tensors.items()}
    del tensors["model.mm_projector.2.weight"], tensors["model.mm_projector.2.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    settings, pixels = (
        EngineSettings(dtype="float32", max_total_tokens=64),
        torch.rand(1, 3, 32, 32),
    )
    encoder = load_rank(EngineConfig(tmp_path, settings)).model_runner.decoder.encoder
    twin = oracle(tmp_path)[1].model
    states = twin.vision_tower(pixels, output_hidden_states=True).hidden_states[-2]
    expected = twin.multi_modal_projector.linear_1(states[0, 1:])
    found = encoder.features({"pixel_values": pixels}, lambda: None)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_marker_past_the_vocabulary_never_reaches_the_model(tmp_path):
    """As in Vicuna's and Mistral's, which end where their tokenizers do."""
    CASES["original-llama"].save(tmp_path)
    change_config(tmp_path, vocab_size=259)
    prompt = prepare_here(tmp_path, [5, 259, 6], [attached(picture(1))])
    assert prompt.tokens == [5, *[0] * 16, 6]
    assert [run[:2] for run in prompt.media.layout.runs] == [(1, 17)]
