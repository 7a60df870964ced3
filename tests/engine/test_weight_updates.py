"""New weights from disk give a fresh engine's bits, and bad ones leave the old serving."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import InvalidRequest
from tests.support.engines import generate, idle, running_engine
from tests.support.tiny_models import peft_errors, random_tokens, save_tiny_adapter, save_tiny_model

PROMPT = random_tokens(40, seed=0)
WEIGHTS = "model.safetensors"
LAST_READ = "model.norm.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With biases, and a tied head."""
    return [
        save_tiny_model(
            tmp_path_factory.mktemp("qwen"), "qwen2", seed=seed, tie_word_embeddings=True
        )
        for seed in range(2)
    ]


@pytest.fixture
def old(models, tmp_path):
    return shutil.copytree(models[0], tmp_path / "old")


@pytest.fixture
def new(models, tmp_path):
    return shutil.copytree(models[1], tmp_path / "new")


def change_tensors(folder, changes):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(folder):
    """Of the last tensor, in place, as a trainer does that writes over its last checkpoint."""
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(-4, 2)
        byte = file.read(1)[0]
        file.seek(-4, 2)
        file.write(bytes([byte ^ 1]))


async def answer(engine):
    tokens = await generate(engine, PROMPT)
    await idle(engine)
    return engine.model_id, tokens


async def update(engine, folder):
    await engine.weights.swap(str(folder), "", await engine.weights.check(str(folder), ""))


@pytest.mark.parametrize("flags", [{"dtype": "bfloat16"}, {"backend": "reference"}], ids=str)
async def test_one_folder_that_is_overwritten_again_and_again(models, old, flags):
    fresh = []
    for model in models:
        async with running_engine(model, **flags) as engine:
            fresh.append(await answer(engine))
    assert fresh[0][0] != fresh[1][0]
    async with running_engine(old, context_length=64, **flags) as engine:
        for turn in (1, 0, 1):
            shutil.copy(models[turn] / WEIGHTS, old)
            await update(engine, old)
            engine.loop.scheduler.drop_cache()
            assert await answer(engine) == fresh[turn]


async def test_adapters_stay_loaded_and_shards_may_differ(old, tmp_path):
    new = save_tiny_model(tmp_path / "new", "qwen2", "100KB", seed=5, tie_word_embeddings=True)
    adapter = save_tiny_adapter(tmp_path / "adapter", old)
    async with running_engine(old) as engine:
        adapter_id = await engine.adapters.load(str(adapter))
        await generate(engine, PROMPT, 8, adapter_id)
        await idle(engine)
        await update(engine, new)
        tokens = await generate(engine, PROMPT, 8, adapter_id)
    assert max(peft_errors(new, adapter, PROMPT, tokens)) < 1e-3


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda folder: change_config(folder, rms_norm_eps=0.5), "norm_eps"),
        (lambda folder: change_config(folder, architectures=["Qwen2Model"]), "generates"),
        (lambda folder: change_tensors(folder, {LAST_READ: None}), LAST_READ),
        (lambda folder: change_tensors(folder, {LAST_READ: torch.ones(71)}), LAST_READ),
        (lambda folder: change_tensors(folder, {LAST_READ: torch.ones(72).log() / 0}), "NaN"),
        (lambda folder: change_tensors(folder, {LAST_READ: torch.full([72], 1e5)}), "float16"),
        (lambda folder: change_tensors(folder, {"extra": torch.ones(1)}), "extra"),
        (lambda folder: change_tensors(folder, {"lm_head.weight": torch.ones(500, 72)}), "ties"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"not a checkpoint"), "safetensors format"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"\2" + bytes(7) + b"[]"), "damaged"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b""), "cut off"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "weight_map"),
        (shutil.rmtree, "not a folder"),
    ],
)
async def test_a_bad_checkpoint_leaves_the_old_weights_serving(old, new, spoil, named):
    spoil(new)
    async with running_engine(old, dtype="float16", disable_radix_cache=True) as engine:
        before = await answer(engine)
        for call in (engine.weights.check, engine.weights.swap):
            with pytest.raises(InvalidRequest) as caught:
                await call(str(new), "")
            assert named in caught.value.message.replace(str(new), "")
        assert await answer(engine) == before


async def test_files_that_change_after_the_check_are_refused_before_anything_is_lost(models, old):
    async with running_engine(old, disable_radix_cache=True) as engine:
        before = await answer(engine)
        shutil.copy(models[1] / WEIGHTS, old)  # so there is nothing to roll back to
        checked = await engine.weights.check(str(old), "")
        change_tensors(old, {LAST_READ: torch.ones(72)})
        with pytest.raises(InvalidRequest, match="have changed"):
            await engine.weights.swap(str(old), "", checked)
        assert await answer(engine) == before


def during_the_swap(engine, action):
    kernels, actions = engine.decoder.kernels, [action]
    overwrite = kernels.overwrite

    def overwrite_and_act(*arguments):
        overwrite(*arguments)
        while actions:
            actions.pop()()

    kernels.overwrite = overwrite_and_act


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda folder: (folder / WEIGHTS).write_bytes(b"")])
async def test_files_that_change_during_the_swap_are_rolled_back(old, new, spoil):
    async with running_engine(old, disable_radix_cache=True) as engine:
        before = await answer(engine)
        during_the_swap(engine, lambda: spoil(new))
        with pytest.raises(InvalidRequest, match="changed since it was hashed"):
            await update(engine, new)
        assert await answer(engine) == before


async def test_it_says_so_when_there_is_nothing_to_roll_back_to(old, new):
    async with running_engine(old) as engine:
        flip_a_bit(old)
        during_the_swap(engine, lambda: flip_a_bit(new))
        with pytest.raises(RuntimeError, match="could not be restored"):
            await update(engine, new)
