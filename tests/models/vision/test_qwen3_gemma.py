"""The promises with DeepStack, recurrent states and bidirectional images; and their configs."""

import asyncio
import functools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kvrelay.core.media_layout import MediaLayout, Run
from kvrelay.core.media_tensors import unpack
from kvrelay.core.sampling_params import ScoringParams
from kvrelay.engine.limits import EngineLimits
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.models.registry import decoder_spec
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay_router.multimodal.registry import media_support
from tests.support.gates import decoded_together
from tests.support.grid_families import generate, largest_error
from tests.support.in_process import in_process_cluster
from tests.support.preparing import pool_here, prepare_here
from tests.support.qwen3_gemma_families import CASES
from tests.support.tiny_models import TINY_SHAPE
from tests.support.vision_models import (
    FPS,
    attached,
    film,
    oracle,
    picture,
    processed,
    save_json,
)

TOLERANCE = 0.005
FLAGS = {"dtype": "float32", "max_running_requests": 4}
KINDS = [
    "gemma3",
    "qwen3.5",
    *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma4", "qwen3-vl")),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def saved(name):
        CASES[name].save(folder := tmp_path_factory.mktemp(name))
        return folder

    return saved


@pytest.fixture(scope="module")
def prompt_of(folder_of):
    def prepared(name, text, *media, **options):
        """Each `@` is a picture, and each `#` a video."""
        case, folder = CASES[name], folder_of(name)
        text = text.replace("@", case.image).replace("#", case.video or "")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer.encode(media_support(folder).with_margins(text))
        return prepare_here(folder, tokens, [attached(each) for each in media], options)

    return prepared


@pytest.mark.parametrize("name", KINDS)
async def test_placement_never_changes_an_answer(name, folder_of, prompt_of):
    folder, first, second = folder_of(name), picture(1), picture(2)
    prompts = [
        prompt_of(name, "Compare @ with @ and say which is better.", first, second),
        prompt_of(name, "Compare @ with @ and say which is better.", second, first),
        prompt_of(name, "Compare @, which is the very same, with nothing.", first),
    ]
    alone = FLAGS | {"colocated": True, "disable_radix_cache": True}
    async with in_process_cluster(folder, **alone) as cluster:
        plain = [(await generate(cluster, each, 40)).tokens for each in prompts]
    assert plain[0] != plain[1]

    async with in_process_cluster(folder, chunked_prefill_size=5, **FLAGS) as cluster:
        cold = [await generate(cluster, each, 40) for each in prompts]
        cached = await asyncio.gather(*(generate(cluster, each, 40) for each in prompts))
    assert [each.tokens for each in cold] == [each.tokens for each in cached] == plain
    assert cold[0].route.transferred_tokens > 0 and cached[0].route.cached_tokens > 0
    assert cold[1].route.cached_tokens == 0  # its tokens are the first's, and its images are not


@pytest.mark.parametrize("page_size", [16, 32])
async def test_a_cache_hit_may_end_inside_an_image(folder_of, prompt_of, page_size):
    first, second = (prompt_of("gemma3", f"What is @{end}", picture(1)) for end in ("a", "b" * 20))
    [image] = second.media.layout.runs
    flags = FLAGS | {"colocated": True, "page_size": page_size, "chunked_prefill_size": 3}
    async with in_process_cluster(folder_of("gemma3"), **flags) as cluster:
        cold = await generate(cluster, second)
        cluster.decode.engine.loop.scheduler.drop_cache()
        await generate(cluster, replace(first, tokens=[*first.tokens[: image.stop], 5, 6, 7]))
        warm = await generate(cluster, second)
    assert image.start < warm.route.cached_tokens < image.stop - 1
    assert warm.tokens == cold.tokens


async def test_retraction_changes_nothing(folder_of, prompt_of):
    prompts = [prompt_of("gemma3", "See @", picture(seed)) for seed in range(3)]
    flags = FLAGS | {"colocated": True, "disable_radix_cache": True, "chunked_prefill_size": 9}
    async with in_process_cluster(folder_of("gemma3"), max_total_tokens=208, **flags) as cluster:
        plain = [(await generate(cluster, each, 100)).tokens for each in prompts]
        together = (generate(cluster, each, 100) for each in prompts)
        answers = await decoded_together(cluster.decode, *together)
    assert sum(answer.route.retractions for answer in answers) > 0
    assert [answer.tokens for answer in answers] == plain


async def test_prompt_logprobs_within_an_image_see_all_of_it(folder_of, prompt_of):
    folder, prompt = folder_of("gemma3"), prompt_of("gemma3", "See @ there", picture(1))
    inputs = processed(folder, "See <start_of_image> there", [picture(1)])
    expected = oracle(folder)[1](**inputs).logits[0, :-1].log_softmax(-1)
    cut = prompt.tokens[: prompt.media.layout.runs[0].stop - 1]
    async with in_process_cluster(folder, chunked_prefill_size=7, **FLAGS) as cluster:
        scored = await cluster.score(prompt.tokens, ScoringParams(1), media=prompt.media)
        with pytest.raises(InvalidRequest, match="inside an image"):
            await cluster.score(cut, ScoringParams(1), media=prompt.media)
    assert largest_error(expected, scored.tokens) < TOLERANCE


async def deepstack_error(cluster, folder, prompt):
    """Qwen's whole processor needs torchvision, and its Pillow half does not."""
    answer = await generate(cluster, prompt, 3)
    ids = torch.tensor([prompt.tokens + [token.id for token in answer.tokens[:-1]]])
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder)
    images = AutoImageProcessor.from_pretrained(folder, backend="pil")(
        picture(1), return_tensors="pt"
    )
    kinds = (ids == model.config.image_token_id).int()
    logits = model(ids, mm_token_type_ids=kinds, **images).logits[0, -3:]
    return largest_error(logits.log_softmax(-1), answer.tokens)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_deepstack_matches_transformers(folder_of, prompt_of, ranks):
    folder, prompt = folder_of("qwen3-vl"), prompt_of("qwen3-vl", "See @ there", picture(1))
    async with in_process_cluster(folder, colocated=True, tp_size=ranks, **FLAGS) as cluster:
        assert await deepstack_error(cluster, folder, prompt) < TOLERANCE


async def test_input_embeds_get_no_deepstack_features(folder_of):
    folder, tokens = folder_of("qwen3-vl"), [5, 80, 33, 2]
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder)
    embeds = model.get_input_embeddings().weight[tokens].detach().numpy().tobytes()
    async with in_process_cluster(folder, colocated=True, **FLAGS) as cluster:
        plain = await cluster.generate(tokens, 3, seed=1)
        embedded = await cluster.generate([0] * 4, 3, seed=1, input_embeds=embeds)
    assert embedded.tokens == plain.tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "gemma4-per-layer"])
async def test_bfloat16_dummy_weights_and_updates(name, folder_of, prompt_of):
    folder, prompt = folder_of(name), prompt_of(name, "See @ there", picture(1))
    flags = FLAGS | {"colocated": True}
    async with in_process_cluster(folder, **flags) as cluster:
        exact = await generate(cluster, prompt, 1, temperature=0)
    dummy = {"model_flags": {"load_format": "dummy"}, "dtype": "bfloat16"}
    async with in_process_cluster(folder, **flags | dummy) as cluster:
        await generate(cluster, prompt, 1)
        await cluster.update_weights(str(folder))
        rounded = await generate(cluster, prompt, 1, temperature=0)
    assert rounded.tokens[0].logprob == pytest.approx(exact.tokens[0].logprob, abs=0.15)


@pytest.mark.torchvision
@pytest.mark.parametrize(
    ("name", "frames", "size", "settings"),
    [
        ("qwen3-vl", 11, (90, 40), {}),
        ("qwen3-vl", 3, (6, 4), {}),
        ("qwen3-vl", 11, (64, 48), {"cap_pixels_per_frame": True, "max_video_tokens": 5}),
        ("gemma4", 11, (90, 40), {}),
    ],
)
def test_frames_are_chosen_sized_and_timed_as_by_the_processor(
    tmp_path, name, frames, size, settings
):
    case, video = CASES[name], film(1, frames, *size)
    case.save(tmp_path)
    if settings:
        stated = json.loads((tmp_path / "video_preprocessor_config.json").read_text())
        save_json(tmp_path, video_preprocessor_config=stated | settings)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    metadata = [{"total_num_frames": frames, "fps": FPS}]
    inputs = processor(
        text=[case.video], videos=[video], video_metadata=metadata, return_tensors="pt"
    )
    prompt = prepare_here(tmp_path, processor.tokenizer.encode(case.video), [attached(video)])
    assert prompt.tokens == inputs["input_ids"][0].tolist()

    [packed] = prompt.media.tensors.values()
    [item] = pool_here(tmp_path)._processes.jobs.family.split("video", inputs)
    ours = unpack(packed)["frames"]
    np.testing.assert_allclose(ours, item.tensors["frames"][: len(ours)], atol=1e-5)


def test_max_pixels_lowers_the_size_of_qwens_frames(prompt_of):
    def rows(**options):
        runs = prompt_of("qwen3-vl", "#", film(0), **options).media.layout.runs
        return [run.stop - run.start for run in runs]

    assert rows() == rows(max_pixels=10**6) == [4 * 5] * 2
    assert rows(max_pixels=24 * 24) == [2 * 3] * 2


def test_gemma3_adds_its_newlines_only_to_a_placeholder_that_is_not_expanded(folder_of):
    expanded = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    text = media_support(folder_of("gemma3")).with_margins(f"{expanded}<start_of_image>")
    assert text == f"{expanded}\n\n<start_of_image>\n\n"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"video_position_ids": torch.tensor([[[0, 0], [0, 1], [1, 0], [1, 1]]])}, "row by row"),
        ({"num_frames_per_video": torch.tensor([2])}, "does not describe 1 frames"),
        ({}, "has 0 timestamps"),
    ],
)
def test_gemma4_refuses_a_processors_output_that_does_not_fit(folder_of, changes, cause):
    tensors = {
        "pixel_values_videos": torch.zeros(1, 4, 48),
        "video_position_ids": torch.tensor([[[0, 0], [1, 0], [0, 1], [1, 1]]]),
        "num_frames_per_video": torch.tensor([1]),
        "input_ids": torch.tensor([[1, 2]]),
    }
    with pytest.raises(InvalidRequest, match=cause):
        pool_here(folder_of("gemma4"))._processes.jobs.family.split("video", tensors | changes)


def test_pan_and_scan_is_refused(tmp_path):
    CASES["gemma3"].save(tmp_path)
    stated = json.loads((tmp_path / "preprocessor_config.json").read_text())
    save_json(tmp_path, preprocessor_config=stated | {"do_pan_and_scan": True})
    with pytest.raises(SetupError, match="do_pan_and_scan"):
        pool_here(tmp_path)


async def test_a_model_with_per_layer_inputs_refuses_input_embeds(folder_of):
    async with in_process_cluster(folder_of("gemma4-per-layer"), colocated=True) as cluster:
        with pytest.raises(InvalidRequest, match="takes no input_embeds"):
            await cluster.generate([0], input_embeds=bytes(4 * 64))


def test_an_image_too_large_for_the_buffers_is_refused():
    limits = EngineLimits(10, 100, 100, 1, has_encoder=True, max_bidirectional_rows=8)
    sequence = Sequence(Kind.PREFILL, [1] * 12, media=MediaLayout((Run(1, 10, b"image"),)))
    with pytest.raises(InvalidRequest, match="9 tokens, over the model's limit of 8"):
        limits.check(sequence)


ARCHITECTURES = ["Gemma3", "Gemma4", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"]


def sparse_config(name, text=None, **vision):
    """It states only the sizes that have no default here."""
    architecture = f"{name}ForConditionalGeneration"
    sizes = ("vocab_size", "intermediate_size")
    stated = {key: TINY_SHAPE[key] for key in sizes} | {
        "hidden_size": 3584,
        "num_attention_heads": 32,
        "num_hidden_layers": 6,
    }
    stated |= {"vocab_size": 262144} if name == "Gemma4" else {"tie_word_embeddings": False}
    config = {"architectures": [architecture], "vision_config": vision}
    config["model_type"] = getattr(transformers, f"{name}Config").model_type
    config["text_config"] = ({} if name == "Gemma3" else stated) | (text or {})
    return config | ({"mm_tokens_per_image": 49} if name == "Gemma3" else {})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_missing_fields_take_transformers_defaults(name, caplog):
    config = sparse_config(name)
    filled = getattr(transformers, f"{name}Config").from_dict(json.loads(json.dumps(config)))
    assert decoder_spec(config) == decoder_spec(json.loads(filled.to_json_string(use_diff=False)))
    assert "no use for" not in caplog.text


def test_a_spec_needs_neither_torch_nor_transformers():
    program = (
        "import json, sys; from kvrelay.models.check import footprint_of\n"
        "from kvrelay.models.registry import decoder_spec\n"
        "for config in json.load(sys.stdin):\n"
        "    footprint_of(decoder_spec(config)), decoder_spec(config, True)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    configs = json.dumps([sparse_config(name) for name in ARCHITECTURES])
    subprocess.run([sys.executable, "-c", program], input=configs, text=True, check=True)


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("Qwen3VL", {"deepstack_visual_indexes": [8, 27]}, "deepstack_visual_indexes"),
        ("Qwen3_5", {"deepstack_visual_indexes": [8]}, "deepstack_visual_indexes"),
        ("Qwen3VL", {"out_hidden_size": 8}, "out_hidden_size"),
        ("Qwen3VL", {"text": {"rope_scaling": {"mrope_interleaved": False}}}, "mrope_interleaved"),
        ("Qwen3VL", {"text": {"rope_scaling": {"mrope_section": [1, 2]}}}, "mrope_section"),
        ("Qwen3VL", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("Gemma3", {"image_size": 96}, "mm_tokens_per_image"),
        ("Gemma3", {"model_type": "clip_vision_model"}, "model_type"),
        ("Gemma4", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("Gemma4", {"text": {"use_bidirectional_attention": "all"}}, "use_bidirectional_attention"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused(name, changes, field):
    with pytest.raises(SetupError, match=field):
        decoder_spec(sparse_config(name, **changes))
