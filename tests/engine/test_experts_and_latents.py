"""Experts and latent attention under the engine's other features. Accuracy is in test_families."""

import asyncio
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig
from kvrelay.errors import InvalidRequest, SetupError
from tests.support.engines import PLAIN, generate, running_engine
from tests.support.expert_families import EXPERT_CASES
from tests.support.in_process import handed_off, in_process_cluster
from tests.support.tiny_models import fresh_transformers_model, random_tokens

PROMPT = random_tokens(53, seed=1)
FLAGS = {"dtype": "float32", "chunked_prefill_size": 24, "max_running_requests": 4}
V3, QWEN = EXPERT_CASES["deepseek-v3"], EXPERT_CASES["qwen2-moe"]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return V3.save(tmp_path_factory.mktemp("deepseek"))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def make_routers_tie(tensors):
    """Experts 0 to 3 always score alike, and only three can be chosen."""
    for name, tensor in tensors.items():
        if name.endswith(("mlp.gate.weight", "correction_bias")):
            tensor[:4] = tensor[0].clone()


@pytest.mark.parametrize(
    ("case", "numerics"),
    [(QWEN, {}), (V3, {}), (V3, {"quantization": "int8", "kv_cache_dtype": "fp8_e4m3"})],
    ids=["experts", "latent", "quantized"],
)
async def test_placement_changes_no_bit(tmp_path, case, numerics):
    edit_tensors(folder := case.save(tmp_path), make_routers_tie)
    prompts = [random_tokens(300, seed=2), PROMPT, PROMPT[:35] + [7] * 9, [3]]
    sampling = {"temperature": 1.0, "seed": 5, "top_logprobs": 2}
    plain = PLAIN | numerics | {"cpu_threads": 1}
    async with in_process_cluster(folder, colocated=True, **plain) as cluster:
        alone = [(await cluster.generate(each, 12, **sampling)).tokens for each in prompts]
    flags = {"chunked_prefill_size": 7, "page_size": 5, "cpu_threads": 3, "max_running_requests": 4}
    async with in_process_cluster(folder, **flags, **numerics) as cluster:
        cold, cached = [
            await asyncio.gather(*(cluster.generate(each, 12, **sampling) for each in prompts))
            for _ in range(2)
        ]
    assert [answer.tokens for answer in cold] == [answer.tokens for answer in cached] == alone
    assert cold[0].route.transferred_tokens == handed_off(cluster.decode, prompts[0])
    assert cached[0].route.cached_tokens == 295


async def test_a_page_holds_only_the_latent_and_comes_back_from_the_host_tier(deepseek):
    flags = FLAGS | {"max_total_tokens": 128, "host_cache_gb": 0.01}
    async with in_process_cluster(deepseek, colocated=True, **flags) as cluster:
        cold = await cluster.generate(PROMPT)
        await cluster.generate(random_tokens(127, seed=2), 1)
        await cluster.settle()
        again = await cluster.generate(PROMPT)
    engine = cluster.decode.engine
    layers, tokens, latent, rotated_key = 3, 16, 22, 8
    assert (
        engine.page_bytes == engine.pool.page_bytes == layers * tokens * (latent + rotated_key) * 4
    )
    assert again.tokens == cold.tokens
    assert engine.loop.scheduler.kv_manager.hit_tokens["host"] == 48


@pytest.mark.parametrize(
    "ranks",
    [
        {"prefill_tp_size": 1, "decode_tp_size": 2, "ep_size": 2},
        pytest.param({"prefill_tp_size": 2, "decode_tp_size": 1}, marks=pytest.mark.slow),
        pytest.param(
            {"prefill_tp_size": 1, "decode_tp_size": 4, "ep_size": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
async def test_several_ranks_match_one_before_and_after_an_update(deepseek, tmp_path, ranks):
    new = V3.save(tmp_path, seed=1)
    async with running_engine(deepseek) as engine:
        expected = await generate(engine, PROMPT)
        whole = engine.decoder.weights.layers[1].mlp._experts.down.weights
    async with in_process_cluster(deepseek, **FLAGS, **ranks) as cluster:
        before = await cluster.generate(PROMPT, 8)
        await cluster.update_weights(str(new))
        after = await cluster.generate(PROMPT, 8)
        own = cluster.decode.engine.decoder.weights.layers[1].mlp._experts.down.weights
    assert len(own) == len(whole) // ranks.get("ep_size", 1)
    assert before.route.transferred_tokens == len(PROMPT) - 1
    for token, wanted in zip(before.tokens, expected, strict=True):
        assert (token.id, token.logprob) == (wanted.id, pytest.approx(wanted.logprob, abs=1e-4))
    assert max(V3.errors(tmp_path, PROMPT, after.tokens)) < 0.005


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"ep_size": 2}, "--ep-size 2 must divide --tp-size 1"),
        ({"tp_size": 4, "ep_size": 3}, "must divide"),
        ({"tp_size": 4, "ep_size": 4}, "to the model's 3 experts"),
    ],
)
def test_an_ep_size_that_does_not_fit_is_refused(deepseek, flags, named):
    overrides = '{"n_routed_experts": 3, "n_group": 1, "topk_group": 1}'
    with pytest.raises(SetupError, match=named):
        EngineConfig(deepseek, EngineSettings(**flags), overrides=overrides).spec()


def test_a_dense_model_refuses_an_ep_size(tiny_model):
    with pytest.raises(SetupError, match="has no experts"):
        EngineConfig(tiny_model, EngineSettings(tp_size=2, ep_size=2)).spec()


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ('{"n_group": 5}', "12 experts do not fit n_group 5"),
        ('{"topk_group": 5}', "topk_group 5"),
        ('{"n_group": 12}', "n_group 12"),
        ('{"num_experts_per_tok": 7}', "7 experts a token, out of 6"),
        ('{"topk_method": "sparsemixer"}', "'sparsemixer'"),
        ('{"scoring_func": "tanh"}', "'tanh'"),
        ('{"qk_rope_head_dim": 7}', "qk_rope_head_dim"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(deepseek, overrides, named):
    with pytest.raises(SetupError, match=named):
        EngineConfig(deepseek, EngineSettings(), overrides=overrides).spec()


async def test_an_update_may_change_the_layout_but_not_lose_an_expert(tmp_path):
    fused = EXPERT_CASES["mixtral, fused"]
    old, new = fused.save(tmp_path / "old") / "transformers", fused.save(tmp_path / "new", seed=1)
    broken = fused.save(tmp_path / "broken", seed=2) / "transformers"
    lost = "model.layers.1.block_sparse_moe.experts.4.w2.weight"
    edit_tensors(broken, lambda tensors: tensors.pop(lost))
    async with running_engine(old) as engine:
        with pytest.raises(InvalidRequest, match=lost):
            await engine.weights.swap(str(broken))
        before = await generate(engine, PROMPT)
        await engine.weights.swap(str(new))
        after = await generate(engine, PROMPT)
    assert max(fused.errors(tmp_path / "old", PROMPT, before)) < 0.005
    assert max(fused.errors(new, PROMPT, after)) < 0.005


def save_adapter(folder, tensors):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    named = {f"base_model.model.{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return str(folder)


async def test_an_adapter_changes_latent_attention_and_shared_experts(deepseek, tmp_path):
    """Against merged weights: told to adapt a shared expert, peft adapts the routed ones too."""
    matrices = {}

    def merge(model):
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and not name.endswith(("kv_b_proj", "lm_head")):
                down = matrices[f"{name}.lora_A"] = 0.1 * torch.randn(2, module.in_features)
                up = matrices[f"{name}.lora_B"] = 0.1 * torch.randn(module.out_features, 2)
                module.weight.data += up @ down

    torch.manual_seed(0)
    merge(merged := fresh_transformers_model(deepseek / "transformers"))
    assert "model.layers.1.mlp.shared_experts.up_proj.lora_A" in matrices
    async with running_engine(deepseek) as engine:
        adapter = await engine.adapters.load(save_adapter(tmp_path, matrices))
        tokens = await generate(engine, PROMPT, adapter=adapter)
    adapted = replace(V3, adjust=lambda model: model.load_state_dict(merged.state_dict()))
    assert max(adapted.errors(deepseek, PROMPT, tokens)) < 0.005
    assert max(V3.errors(deepseek, PROMPT, tokens)) > 0.1


async def test_an_adapter_for_what_cannot_be_adapted_is_refused_by_name(deepseek, tmp_path):
    async with running_engine(deepseek) as engine:
        for module in ("self_attn.kv_b_proj", "mlp.gate", "mlp.experts.3.up_proj", "mlp.experts"):
            name = f"model.layers.1.{module}.lora_A"
            with pytest.raises(InvalidRequest, match=f"{name}.* routed experts"):
                await engine.adapters.load(save_adapter(tmp_path, {name: torch.ones(2, 64)}))
