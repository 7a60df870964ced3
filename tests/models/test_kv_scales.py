"""A checkpoint's scales under an FP8 KV cache.

Powers of two change no rounding. So a model whose keys and values are so many times larger, and
whose scales say so, must give exactly the answers of the plain one. With no scales, it saturates.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import RequestError, SetupError
from tests.support.engines import generate, running_engine
from tests.support.expert_families import EXPERT_CASES
from tests.support.tiny_models import random_tokens, save_tiny_model

PROMPT = random_tokens(20, seed=1)
FP8 = {"kv_cache_dtype": "fp8_e4m3", "max_running_requests": 1}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("plain"))


def enlarged(plain, folder, keys, values, **scales):
    """`keys` and `values` have a factor for each KV head."""
    tensors = load_file(plain / "model.safetensors")
    keys, values = (torch.tensor(each).repeat_interleave(16) for each in (keys, values))
    for block in (f"model.layers.{layer}.self_attn" for layer in range(2)):
        tensors[f"{block}.k_proj.weight"] *= keys[:, None]
        tensors[f"{block}.q_proj.weight"] /= keys.repeat_interleave(2)[:, None]
        tensors[f"{block}.v_proj.weight"] *= values[:, None]
        tensors[f"{block}.o_proj.weight"] /= values.repeat_interleave(2)
        tensors |= {f"{block}.{name}": torch.tensor(each) for name, each in scales.items()}
    save_file(tensors, shutil.copytree(plain, folder) / "model.safetensors")
    return folder


async def answer(folder):
    async with running_engine(folder, **FP8) as engine:
        return await generate(engine, PROMPT)


async def test_every_spelling_is_followed_also_by_an_update(tmp_path, plain):
    expected, keys, values = await answer(plain), [512.0] * 2, [2048.0] * 2
    assert await answer(enlarged(plain, tmp_path / "unscaled", keys, values)) != expected

    modelopt = {"k_proj.k_scale": 512.0, "v_proj.v_scale": 2048.0}
    by_head = {"k_scale": [[[256.0]], [[4096.0]]], "v_scale": [[[1024.0]], [[0.5]]]}
    updates = [
        enlarged(plain, tmp_path / "heads", [256.0, 4096.0], [1024.0, 0.5], **by_head),
        enlarged(plain, tmp_path / "old", keys, keys, kv_scale=[512.0]),
        plain,
    ]
    served = enlarged(plain, tmp_path / "modelopt", keys, values, **modelopt)
    async with running_engine(served, **FP8) as engine:
        assert await generate(engine, PROMPT) == expected
        for folder in updates:
            await engine.weights.swap(str(folder))
            assert await generate(engine, PROMPT) == expected


async def test_a_layer_that_shares_kv_takes_the_scales_of_its_source(tmp_path):
    case = EXPERT_CASES["gemma4, shared kv, per-layer inputs"]
    expected = await answer(folder := case.save(tmp_path))
    tensors = load_file(folder / "model.safetensors")
    for layer in range(5):
        block, factor = f"model.layers.{layer}.self_attn", 1024.0 if layer % 3 == 1 else 256.0
        tensors[f"{block}.q_norm.weight"] /= factor
        if layer < 3:
            tensors[f"{block}.k_norm.weight"] *= factor
            tensors[f"{block}.k_scale"] = torch.tensor(factor)
    save_file(tensors, folder / "model.safetensors")
    assert await answer(folder) == expected


async def test_scales_that_cannot_be_followed_are_refused(tmp_path, plain):
    ones = [1.0] * 2
    with pytest.raises(SetupError, match="k_scale must be one positive number"):
        await answer(enlarged(plain, tmp_path / "zero", ones, ones, k_scale=0.0))
    scaled = enlarged(plain, tmp_path / "scaled", ones, ones, k_scale=2.0)
    async with running_engine(plain, **FP8) as engine:
        with pytest.raises(RequestError, match="KV scales where the served model has none"):
            await engine.weights.swap(str(scaled))
