"""M-RoPE, cross-attention and GLM-Image's grids, against transformers."""

import re
import shutil

import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kvrelay.core.sampling_params import Grammar, ScoringParams
from kvrelay.errors import InvalidRequest
from tests.support.grid_families import GLM_OUTPUTS, GridModel, generate, largest_error
from tests.support.in_process import in_process_cluster
from tests.support.vision_models import distributions, film, oracle, picture, processed

TOLERANCE = 0.005
FLAGS = {"dtype": "float32", "max_running_requests": 4, "chunked_prefill_size": 50}
WIDE, SMALL, LARGE = picture(0, 64, 30), picture(1, 30, 30), picture(2, 70, 60)  # 2, 1, 4 tiles


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return GridModel("qwen2.5-vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    return GridModel("mllama", tmp_path_factory.mktemp("mllama"))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return GridModel("glm-image", tmp_path_factory.mktemp("glm"))


def error_of(model, inputs, answer):
    output = [token.id for token in answer.tokens]
    return largest_error(distributions(model.folder, inputs, output), answer.tokens)


async def mllama_error(cluster, model, text, *pictures, new_tokens=4):
    inputs = processed(model.folder, model.text(text), pictures)
    prompt = model.prepare(text, *pictures)
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    return error_of(model, inputs, await generate(cluster, prompt, new_tokens))


async def glm_error(cluster, model, text, *pictures, new_tokens=16):
    processor, options = oracle(model.folder)[0], model.options
    inputs = processor([[*pictures]], [model.text(text)], return_tensors="pt", **options)
    prompt = model.prepare(text, *pictures)
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    return error_of(model, inputs, await generate(cluster, prompt, new_tokens))


async def qwen_error(cluster, model):
    """Its full processor needs torchvision, so the video is given as tensors."""
    pictures = AutoImageProcessor.from_pretrained(model.folder, backend="pil")
    video = {
        "pixel_values_videos": torch.randn(72, 96, generator=torch.manual_seed(0)),
        "video_grid_thw": torch.tensor([[3, 4, 6]]),
        "second_per_grid_ts": torch.tensor([0.7]),
    }
    prompt = model.prepare("Here @ and #, then @. Well?", WIDE, video, LARGE)
    answer = await generate(cluster, prompt, 4)

    ids = torch.tensor([prompt.tokens + [token.id for token in answer.tokens[:-1]]])
    reference = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(model.folder)
    kinds = (ids == reference.config.image_token_id) + 2 * (ids == reference.config.video_token_id)
    images = pictures([WIDE, LARGE], return_tensors="pt")
    with torch.no_grad():
        logits = reference(ids, mm_token_type_ids=kinds, **images, **video).logits[0]
    return largest_error(logits[-4:].log_softmax(-1), answer.tokens)


async def test_qwen_places_images_and_a_video_by_its_clock(qwen):
    async with in_process_cluster(qwen.folder, **FLAGS) as cluster:
        assert await qwen_error(cluster, qwen) < TOLERANCE


def test_max_pixels_only_lowers_the_size_of_images_and_frames(qwen):
    def tokens(**options):
        runs = qwen.prepare("@#", LARGE, film(0), **options).media.layout.runs
        return [run.stop - run.start for run in runs]

    assert tokens() == tokens(max_pixels=10**6) == [6 * 5, 2 * 6 * 5]
    assert tokens(max_pixels=24 * 24) == [3 * 2, 2 * 3 * 2]
    with pytest.raises(InvalidRequest, match="max_pixels"):
        tokens(max_pixels=True)


async def test_a_video_whose_clock_runs_past_the_context_is_refused(qwen):
    video = {"pixel_values_videos": torch.ones(8, 96), "video_grid_thw": torch.tensor([[2, 2, 2]])}
    prompt = qwen.prepare("See #", video | {"second_per_grid_ts": torch.tensor([200.0])})
    async with in_process_cluster(qwen.folder, colocated=True, **FLAGS) as cluster:
        with pytest.raises(InvalidRequest, match="--context-length"):
            await generate(cluster, prompt)


async def test_mllama_tokens_see_the_images_and_tiles_that_they_do_in_transformers(mllama):
    async with in_process_cluster(mllama.folder, **FLAGS) as cluster:
        for text, *pictures in [
            ("<s>Before @ and after", WIDE),
            ("@<s>Nothing before", SMALL),
            ("<s>Side by side @@ and last @", SMALL, WIDE, LARGE),
            ("<s>One @, the same @, and two @@ more", WIDE, WIDE, LARGE, SMALL),
        ]:
            assert await mllama_error(cluster, mllama, text, *pictures) < TOLERANCE, text
        text = await cluster.generate(ids := mllama.ids("<s>No picture for this @"))
    assert error_of(mllama, {"input_ids": torch.tensor([ids])}, text) < TOLERANCE


async def test_mllama_scores_the_tokens_that_it_could_have_written(mllama):
    prompt = mllama.prepare("<s>See @ there", WIDE)
    after = prompt.tokens.index(mllama.ids("@")[0]) + 1
    inputs = processed(mllama.folder, mllama.text("<s>See @ there"), [WIDE])
    expected = oracle(mllama.folder)[1](**inputs).logits[0, after - 1 : -1].log_softmax(-1)
    async with in_process_cluster(mllama.folder, **FLAGS) as cluster:

        def score(start):
            return cluster.score(prompt.tokens, ScoringParams(start), media=prompt.media)

        assert largest_error(expected, (await score(after)).tokens) < TOLERANCE
        with pytest.raises(InvalidRequest, match="cannot output it"):
            await score(1)


async def test_a_repetition_penalty_covers_neither_the_cross_attention_prefix_nor_the_image_token(
    mllama,
):
    prompt = mllama.prepare("<s>See @", WIDE)
    inputs = processed(mllama.folder, mllama.text("<s>See @"), [WIDE])
    logits = oracle(mllama.folder)[1](**inputs).logits[0, -1]
    lift = (
        logits.max() - logits[0]
    ).item() + 0.1  # the prefix's token wins, unless it is penalized
    sampling = {"logit_bias": ((0, lift),), "repetition_penalty": 2, "temperature": 0}
    async with in_process_cluster(mllama.folder, colocated=True, **FLAGS) as cluster:
        answer = await generate(cluster, prompt, 1, **sampling)
    assert answer.tokens[0].id == 0


async def test_mllama_follows_a_grammar_though_its_tokenizer_outgrows_its_head(mllama):
    sampling = {"grammar": Grammar("regex", "It is [ab]{3}"), "stop_token_ids": frozenset([257])}
    async with in_process_cluster(mllama.folder, **FLAGS) as cluster:
        answer = await generate(cluster, mllama.prepare("<s>See @", WIDE), **sampling)
    text = mllama.tokenizer.decode([token.id for token in answer.tokens])
    assert re.fullmatch("It is [ab]{3}</s>", text)


async def test_mllama_refuses_images_on_pages_that_its_prefix_does_not_fill(mllama):
    async with in_process_cluster(mllama.folder, colocated=True, page_size=256) as cluster:
        with pytest.raises(InvalidRequest, match="--page-size"):
            await generate(cluster, mllama.prepare("@", SMALL))


async def test_glm_image_fills_its_preview_and_its_target(glm):
    inputs = oracle(glm.folder)[0](text=["A cat"], return_tensors="pt")
    inputs["image_grid_thw"] = grids = torch.tensor([[1, 3, 5], [1, 3, 2]])
    prompt = glm.prepare(inputs["input_ids"][0].tolist(), {"image_grid_thw": grids})
    async with in_process_cluster(glm.folder, **FLAGS) as cluster:
        assert error_of(glm, inputs, await generate(cluster, prompt, 15 + 6 + 2)) < TOLERANCE
        assert await glm_error(cluster, glm, "@ and @ as one", WIDE, LARGE) < TOLERANCE


async def test_glm_image_reads_tokens_that_it_cannot_write(glm):
    prompt = glm.prepare("A cat")
    assert max(prompt.tokens) >= GLM_OUTPUTS
    async with in_process_cluster(glm.folder, colocated=True, **FLAGS) as cluster:
        limits = cluster.dispatcher.limits()
        assert (limits.vocab_size, limits.prompt_vocab_size) == (GLM_OUTPUTS, 384)
        answer = await generate(cluster, prompt, 40, repetition_penalty=1.5)
        assert max(token.id for token in answer.tokens) < GLM_OUTPUTS
        for beyond in (
            {"logit_bias": ((GLM_OUTPUTS, 1.0),)},
            {"stop_token_ids": frozenset([GLM_OUTPUTS])},
            {"logprob_token_ids": (GLM_OUTPUTS,)},
        ):
            with pytest.raises(InvalidRequest, match=f"from 0 to {GLM_OUTPUTS - 1}"):
                await generate(cluster, prompt, **beyond)


def test_glm_image_takes_its_targets_in_any_form(glm):
    processor = oracle(glm.folder)[0]
    for text, pictures in (("A cat", []), ("@ in blue", [WIDE])):
        wanted = glm.prepare(text, *pictures)
        images = {"images": [pictures]} if pictures else {}
        inputs = dict(
            processor(text=[glm.text(text)], return_tensors="pt", **images, **glm.options)
        )
        grids = inputs["image_grid_thw"]
        for media in (
            pictures,  # the prompt's own end gives the sizes
            [*pictures, {"image_grid_thw": grids}],
            [*pictures, {"image_grid_thw": grids[len(pictures) :]}],
            [inputs],
        ):
            prompt = glm.prepare(wanted.tokens, *media)
            assert prompt.tokens == wanted.tokens
            assert prompt.media.layout.positions == wanted.media.layout.positions


@pytest.mark.parametrize(
    ("text", "grids", "cause"),
    [
        ("A cat", [[1, 0, 4]], "must be positive"),
        ("A cat", [[2, 4, 4]], "must start with 1"),
        ("A cat", [[1, 1, 1]] * 257, "at most 256 rows"),
        ("A cat", [[1, 1 << 40, 1 << 40]], "model's context"),
        ("<|dit_token_16384|>abc<|dit_token_16385|>", [[1, 1, 3]], "no target grid"),
        ("<|dit_token_16384|>abc<|dit_token_16385|>", [[1, 2, 2], [1, 2, 2]], "do not fit"),
    ],
)
def test_grids_that_do_not_fit_are_refused(glm, text, grids, cause):
    with pytest.raises(InvalidRequest, match=cause):
        glm.prepare(glm.ids(text), {"image_grid_thw": torch.tensor(grids)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"backend": "triton", "disable_cuda_graph": True}, {"tp_size": 2}], ids=str
)
async def test_on_triton_and_on_two_ranks(tmp_path, glm, flags):
    """GLM-Image stands for M-RoPE. Triton's interpreter is slow, so all is as short as can be."""
    mllama = GridModel("mllama", tmp_path, layers=2, cross_layers=(1,))
    async with in_process_cluster(mllama.folder, colocated=True, **FLAGS | flags) as cluster:
        assert await mllama_error(cluster, mllama, "<s>@", SMALL, new_tokens=2) < TOLERANCE
    async with in_process_cluster(glm.folder, colocated=True, **FLAGS | flags) as cluster:
        assert await glm_error(cluster, glm, "@", SMALL, new_tokens=3) < TOLERANCE


async def test_bfloat16_stays_within_the_default_tolerance(qwen, mllama):
    flags = FLAGS | {"dtype": "bfloat16"}
    async with in_process_cluster(qwen.folder, colocated=True, **flags) as cluster:
        assert await qwen_error(cluster, qwen) < 0.15
    async with in_process_cluster(mllama.folder, colocated=True, **flags) as cluster:
        assert await mllama_error(cluster, mllama, "<s>See @ there", WIDE) < 0.15


async def test_mllama_follows_an_adapter_and_new_weights(tmp_path):
    """Here its first layer is one of cross-attention, which has no update before it."""
    from peft import LoraConfig, get_peft_model

    old, new = (
        GridModel("mllama", tmp_path / str(seed), seed=seed, cross_layers=(0, 2)) for seed in (0, 1)
    )
    reference = transformers.MllamaForConditionalGeneration.from_pretrained(new.folder)
    config = LoraConfig(r=4, target_modules=r".*language_model.*_proj", init_lora_weights=False)
    adapted = get_peft_model(reference, config)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(new.folder, tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)

    prompt = old.prepare("<s>See @ there", WIDE)
    async with in_process_cluster(old.folder, **FLAGS) as cluster:
        await generate(cluster, prompt)
        await cluster.update_weights(str(new.folder))
        await cluster.dispatcher.admin.load_adapter("a", str(tmp_path / "adapter"))
        answer = await generate(cluster, prompt, 1, adapter="a")
    inputs = processed(merged, old.text("<s>See @ there"), [WIDE])
    expected = oracle(merged)[1](**inputs, use_cache=False).logits[0, -1:].log_softmax(-1)
    assert largest_error(expected, answer.tokens) < TOLERANCE
