"""Each family against transformers, across a page transfer and past any sliding window."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import PLAIN, generate, running_engine
from tests.support.expert_families import EXPERT_CASES
from tests.support.families import CASES as DENSE_CASES
from tests.support.families import Case, rope
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.in_process import handed_off, in_process_cluster
from tests.support.layouts import renamed
from tests.support.tiny_models import fresh_transformers_model, random_tokens, save_tiny_adapter

CASES = DENSE_CASES | EXPERT_CASES | HYBRID_CASES
PROMPT = random_tokens(53, seed=1)
FLAGS = {"dtype": "float32", "chunked_prefill_size": 24, "max_running_requests": 4}
TOLERANCE = 0.005
NESTED = (r"^model\.", "model.language_model.")


# Each differs from another case of its family only in what the host does: names, layouts, rope
# tables or which layers have what. The interpreter is too slow to run the same kernels again.
SAME_KERNELS = {
    *("llama, dynamic rope", "llama, longrope", "llama, linear rope, no gqa", "mixtral, fused"),
    *("mistral, no window", "mistral, window in one layer", "qwen2, window off", "baichuan"),
    *("qwen2, yarn past its length", "qwen2, yarn with attn_factor", "gemma3, as published"),
    *("gpt-bigcode, no mqa", "chatglm2-32k, no gqa", "grok-1, mixtral's names", "granite4"),
    *("deepseek-v2-lite, fused", "granite4, experts, no rope", "gemma4", "qwen3.5-moe, fused"),
}
ON_TRITON = [
    pytest.param(name, marks=() if name == "gemma2" else pytest.mark.slow)
    for name in CASES
    if name not in SAME_KERNELS
]


async def across_a_transfer(folder, prompt=PROMPT, new_tokens=14, recomputed=0, **flags):
    async with in_process_cluster(folder, **FLAGS | flags) as cluster:
        answer = await cluster.generate(prompt, new_tokens, temperature=1.0)
    again = handed_off(cluster.decode, range(recomputed + 1))
    assert answer.route.transferred_tokens == handed_off(cluster.decode, prompt) + again
    return answer.tokens


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
async def test_a_family_matches_transformers(tmp_path, caplog, name, backend):
    case = CASES[name]
    tokens = await across_a_transfer(
        case.save(tmp_path), recomputed=case.rope_threshold, backend=backend, **case.flags
    )
    assert max(case.errors(tmp_path, PROMPT, tokens)) < TOLERANCE
    assert "config.json" not in caplog.text


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # as on a GPU, it saturates
@pytest.mark.parametrize("name", ON_TRITON)
async def test_a_family_matches_transformers_on_triton(tmp_path, name):
    case, prompt = CASES[name], PROMPT[:18]  # the interpreter takes a while for each row
    tokens = await across_a_transfer(case.save(tmp_path), prompt, 2, backend="triton", **case.flags)
    assert max(case.errors(tmp_path, prompt, tokens)) < TOLERANCE


@pytest.mark.parametrize(
    "name",
    [
        *("gemma2", "command-r", "stablelm", "gpt2", "baichuan2, alibi", "ministral3", "olmo3"),
        *("gpt-oss", "llama4 scout", "qwen3.5", "nemotron3, latent experts"),
        *("gemma4, experts", "gemma4, shared kv, per-layer inputs"),
        *("lfm2", "glm5, shared selections"),
    ],
)
async def test_placement_changes_no_bit(tmp_path, name):
    """Between them these use every kernel that Llama does not."""
    folder, prompts = CASES[name].save(tmp_path), [PROMPT, PROMPT[:35] + [7] * 9, [3]]
    async with in_process_cluster(folder, colocated=True, **PLAIN) as cluster:
        alone = [(await cluster.generate(each, temperature=1.0)).tokens for each in prompts]
    flags = {"chunked_prefill_size": 7, "max_running_requests": 4}
    async with in_process_cluster(folder, **flags) as cluster:
        for _ in ("cold", "cached"):
            answers = await asyncio.gather(*(cluster.generate(p, temperature=1.0) for p in prompts))
            assert [answer.tokens for answer in answers] == alone
    assert answers[0].route.cached_tokens == 48


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name[:6] not in ("llama,", "qwen2,")])
async def test_two_ranks_match_transformers_before_and_after_an_update(tmp_path, name):
    case, old, new = CASES[name], tmp_path / "old", tmp_path / "new"
    # Two ranks that share one group of Mamba heads cannot take pages from one rank.
    is_alone = name == "granite4, mamba"
    ranks = {"colocated": True, "tp_size": 2} if is_alone else {"decode_tp_size": 2}
    async with in_process_cluster(case.save(old), **ranks, **FLAGS) as cluster:
        before = await cluster.generate(PROMPT, temperature=1.0)
        await cluster.update_weights(str(case.save(new, seed=1)))
        after = await cluster.generate(PROMPT, temperature=1.0)
    assert is_alone or before.route.transferred_tokens == handed_off(cluster.decode, PROMPT)
    assert max(case.errors(old, PROMPT, before.tokens)) < TOLERANCE
    assert max(case.errors(new, PROMPT, after.tokens)) < TOLERANCE


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "gpt-bigcode, no mqa",
        "command-r",
        "phi3, window",
        "glm4",
        "qwen3.5",
        "lfm2",
        "gemma4",
        "gemma4, shared kv, per-layer inputs",
    ],
)
async def test_an_adapter_and_an_update_follow_the_layout(tmp_path, name):
    """Their modules are fused, transposed or interleaved."""
    case, old, new = CASES[name], tmp_path / "old", tmp_path / "new"
    folder = case.save(old)
    adapter = save_tiny_adapter(tmp_path / "adapter", folder, target_modules="all-linear")
    async with running_engine(folder) as engine:
        adapter_id = await engine.adapters.load(str(adapter))
        before = await generate(engine, PROMPT, adapter=adapter_id)
        await engine.weights.swap(str(case.save(new, seed=1)))
        after = await generate(engine, PROMPT, adapter=adapter_id)
    assert max(case.errors(old, PROMPT, before, adapter)) < TOLERANCE
    assert max(case.errors(new, PROMPT, after, adapter)) < TOLERANCE


@pytest.mark.parametrize("name", ["granite", "gemma3"])
async def test_input_embeds_are_scaled_only_where_transformers_scales_them(tmp_path, name):
    folder = CASES[name].save(tmp_path)
    rows = fresh_transformers_model(folder).get_input_embeddings()(torch.tensor(PROMPT))
    async with running_engine(folder) as engine:
        tokens = await generate(engine, [0] * len(PROMPT), embeds=rows.numpy().tobytes())
    assert max(CASES[name].errors(tmp_path, PROMPT, tokens)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "kind", "architecture", "renames"),
    [
        ("llama4 scout", "llama4", "Llama4", ("^", "language_model.")),
        ("qwen3.5-moe, fused", "qwen3_5_moe", "Qwen3_5Moe", NESTED),
        ("gemma4, experts", "gemma4", "Gemma4", NESTED),
    ],
    ids=["llama4", "qwen3.5", "gemma4"],
)
async def test_a_language_model_published_beside_a_vision_encoder(
    tmp_path, name, kind, architecture, renames
):
    served = shutil.copytree(CASES[name].save(tmp_path / "text"), tmp_path / "whole")
    text = json.loads((served / "config.json").read_text()) | {"architectures": None}
    whole = {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": kind}
    (served / "config.json").write_text(json.dumps(whole | {"text_config": text}))
    tensors = renamed(load_file(served / "model.safetensors"), renames)
    save_file(tensors | {"vision_model.x.weight": torch.ones(2)}, served / "model.safetensors")
    tokens = await across_a_transfer(served, model_flags={"language_model_only": True})
    assert max(CASES[name].errors(tmp_path / "text", PROMPT, tokens)) < TOLERANCE


async def test_stablelm_as_it_was_before_transformers_had_it(tmp_path):
    case = Case(
        CASES["stablelm"].config | {"layer_norm_eps": 0.01} | rope(partial_rotary_factor=0.5)
    )
    path = case.save(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config |= {"architectures": ["StableLMEpochForCausalLM"], "rope_parameters": None}
    config |= {"norm_eps": config.pop("layer_norm_eps"), "rope_pct": 0.5, "rope_theta": 500}
    served = shutil.copytree(path.parent, tmp_path / "old")
    (served / "config.json").write_text(json.dumps(config))
    assert max(case.errors(tmp_path, PROMPT, await across_a_transfer(served))) < TOLERANCE


@pytest.mark.parametrize(
    "name",
    ["llama, tied, llama3 rope", "qwen2, window in one layer", "gemma", "gemma2", "stablelm"],
)
async def test_a_config_in_the_older_spelling(tmp_path, name):
    path = CASES[name].save(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"], config["torch_dtype"] = scaling.pop("rope_theta"), config.pop("dtype")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config.pop("layer_types", None)
    if name.startswith("gemma"):
        config.pop("tie_word_embeddings")
        config["hidden_act"] = "gelu"
    path.write_text(json.dumps(config))
    tokens = await across_a_transfer(path.parent, backend="cpu")
    assert max(CASES[name].errors(tmp_path, PROMPT, tokens)) < 1e-4  # as close as the two GELUs
