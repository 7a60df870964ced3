"""Decoders of no native family, through transformers' attention interface."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine
from kvrelay.errors import InvalidRequest, SetupError
from tests.support.engines import generate, running_engine
from tests.support.families import EVEN, IDS, LONGROPE, ONE_WINDOW, Case, rope
from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import random_tokens, save_tiny_adapter, save_tiny_model

PROMPT = random_tokens(53, seed=1)
COHERE2 = Case({"family": "cohere2", "shape": EVEN, "logit_scale": 0.5, **ONE_WINDOW, **IDS})
CASES = {
    "cohere2: scaled logits": COHERE2,
    "vaultgemma: a window in one layer": Case(
        {"family": "vaultgemma", "final_logit_softcapping": 4.0, **ONE_WINDOW}
    ),
    "arcee: longrope": Case(
        {"family": "arcee", **IDS} | rope("longrope", **LONGROPE), rope_threshold=60
    ),
    "starcoder2: a window": Case({"family": "starcoder2", "sliding_window": 10, **IDS}),
    "moshi: a window that it ignores": Case(
        {"family": "moshi", "sliding_window": 10, "ffn_dim": 64}
    ),
    "opt: learned positions": Case(
        {"family": "opt", "shape": EVEN, "ffn_dim": 100, "word_embed_proj_dim": 64}
    ),
}


def refusal(folder, **flags):
    with pytest.raises(SetupError) as caught:
        load_engine(EngineConfig(folder, EngineSettings(max_total_tokens=64, **flags)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", CASES)
async def test_it_matches_transformers_in_a_batch_cold_and_cached(tmp_path, name):
    case, prompts = CASES[name], [PROMPT, PROMPT[:35] + [7] * 9]
    flags = {"dtype": "float32", "chunked_prefill_size": 24, **case.flags}
    async with in_process_cluster(case.save(tmp_path), **flags) as cluster:
        cold = await asyncio.gather(*(cluster.generate(each, temperature=1.0) for each in prompts))
        cached = await cluster.generate(PROMPT, temperature=1.0)
    assert cold[0].route.transferred_tokens > 0
    assert cached.route.cached_tokens == 48
    for prompt, answer in zip([*prompts, PROMPT], [*cold, cached], strict=True):
        assert max(case.errors(tmp_path, prompt, answer.tokens)) < 0.005


@pytest.mark.slow
async def test_it_matches_transformers_on_triton(tmp_path):
    case = CASES["vaultgemma: a window in one layer"]
    async with running_engine(case.save(tmp_path), backend="triton") as engine:
        tokens = await generate(engine, PROMPT)
    assert max(case.errors(tmp_path, PROMPT, tokens)) < 0.005


async def test_it_takes_new_weights_but_no_other_arithmetic_and_no_adapter(tmp_path):
    old, new = COHERE2.save(tmp_path / "old"), COHERE2.save(tmp_path / "new", seed=1)
    other = save_tiny_model(tmp_path / "other", **COHERE2.config | {"logit_scale": 5.0})
    async with running_engine(old) as engine:
        with pytest.raises(InvalidRequest, match="logit_scale"):
            await engine.weights.check(str(other), "")
        with pytest.raises(InvalidRequest, match="rules out adapters"):
            await engine.adapters.load(str(save_tiny_adapter(tmp_path / "adapter", old)))
        await engine.weights.swap(str(new))
        tokens = await generate(engine, PROMPT)
    assert max(COHERE2.errors(tmp_path / "new", PROMPT, tokens)) < 0.005


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"family": "bloom", "shape": {"vocab_size": 500}}, "attention interface"),
        ({"family": "minimax", "layer_types": ["linear_attention", "full_attention"]}, "linear_a"),
        ({"family": "granite_swa", **IDS}, "attention sinks"),
        ({"family": "starcoder2", "is_causal": False, **IDS}, "differ from eager"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["family"],
)
def test_what_the_pool_cannot_serve_is_refused_with_the_reason(tmp_path, config, reason):
    assert reason in refusal(save_tiny_model(tmp_path, **config))


def test_flags_and_tensors_that_do_not_fit_are_named(tmp_path):
    folder = COHERE2.save(tmp_path)
    assert "--tp-size" in refusal(folder, tp_size=2)
    assert "--deterministic" in refusal(folder, deterministic=True)
    assert "--quantization" in refusal(folder, quantization="int8")

    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in [
        ("model.norm.weight", None),
        ("model.norm.weight", torch.ones(3)),
        ("model.norm.bias", torch.ones(64)),
    ]:
        changed = tensors | {name: tensor}
        save_file({key: each for key, each in changed.items() if each is not None}, file)
        assert name in refusal(folder)


def test_dummy_weights_need_only_a_config(tmp_path):
    config = EVEN | IDS | {"architectures": ["Cohere2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine_config = EngineConfig(tmp_path, EngineSettings(max_total_tokens=64), dummy_weights=True)
    first, second = (load_engine(engine_config).decoder.logits(torch.ones(1, 64)) for _ in range(2))
    assert torch.equal(first, second)
