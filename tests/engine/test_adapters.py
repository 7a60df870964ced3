"""LoRA adapters against peft, in any company, and as they come and go."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import InvalidRequest, Unavailable
from kvrelay.layers.lora_tables import TableBank
from tests.support.engines import PLAIN, generate, idle, running_engine, submit
from tests.support.families import CASES
from tests.support.gates import StepGate
from tests.support.meta_device import intercept_launches, meta_decoder
from tests.support.routing import until
from tests.support.tiny_models import ALL_MODULES, peft_errors, random_tokens, save_tiny_adapter

KINDS = {
    "every module": {},
    "rslora on a subset": {
        "r": 5,
        "use_rslora": True,
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [1],
    },
    "patterns, embeddings and head": {
        "target_modules": [*ALL_MODULES, "embed_tokens", "lm_head"],
        "rank_pattern": {"k_proj": 19, r"^model.layers.0.mlp.down_proj": 1},
        "alpha_pattern": {r"1\.self_attn\.o_proj": 20},
    },
    "saved embeddings and head": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "a saved head, and LoRA on the embeddings": {
        "target_modules": ["embed_tokens"],
        "modules_to_save": ["lm_head", "classifier"],
        "save_tables": True,
    },
}
PROMPT = random_tokens(12, seed=0) * 3  # so that there is something to guess
SAMPLING = {"temperature": 1.0, "seed": 3}
A_TENSOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
SAVED_HEAD = "base_model.model.lm_head.weight"
SAVED_AND_TIED = {
    "target_modules": ["q_proj"],
    "modules_to_save": ["lm_head"],
    "ensure_weight_tying": True,
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [
        save_tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed, **lora)
        for seed, lora in enumerate(KINDS.values())
    ]


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters[0], tmp_path / "adapter")


async def load_all(engine, folders):
    return [await engine.adapters.load(str(folder)) for folder in folders]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_a_batch_of_adapters_and_base_rows_matches_peft(tiny_model, adapters, backend):
    async with running_engine(tiny_model, backend=backend) as engine:
        ids = ["", *await load_all(engine, adapters)]
        answers = await asyncio.gather(*(generate(engine, PROMPT, 8, id, **SAMPLING) for id in ids))
    for folder, tokens in zip([None, *adapters], answers, strict=True):
        assert max(peft_errors(tiny_model, folder, PROMPT, tokens)) < 1e-3
    assert min(max(peft_errors(tiny_model, None, PROMPT, each)) for each in answers[1:]) > 0.02


@pytest.mark.parametrize(
    "flags",
    [
        {"chunked_prefill_size": 7, "cpu_threads": 3},
        {"speculative_algorithm": "ngram"},
        {"max_total_tokens": 208},
    ],
    ids=str,
)
async def test_no_bit_depends_on_the_batch_or_the_schedule(tiny_model, adapters, flags):
    async with running_engine(tiny_model, dtype="auto", **PLAIN) as engine:
        ids = ["", *await load_all(engine, adapters)]
        alone = [await generate(engine, PROMPT, 40, id) for id in ids]
    async with running_engine(tiny_model, dtype="auto", **flags) as engine:
        await load_all(engine, reversed(adapters))
        for _ in ("cold", "cached"):
            assert await asyncio.gather(*(generate(engine, PROMPT, 40, id) for id in ids)) == alone
        assert (engine.loop.scheduler.retractions > 0) == ("max_total_tokens" in flags)


async def test_a_stream_goes_on_unchanged_while_adapters_are_loaded(tiny_model, adapters):
    async with running_engine(tiny_model) as engine:
        (first,) = await load_all(engine, adapters[:1])
        expected = await generate(engine, PROMPT, 20, first)
        gate = StepGate(SimpleNamespace(engine=engine), allowed=5)
        answer = await submit(engine, PROMPT, 20, first)
        await until(lambda: len(answer.tokens) == 5)
        await load_all(engine, adapters[1:])
        gate.allow()
        assert await answer.done == expected


async def test_an_unloaded_adapter_keeps_its_slot_until_its_sequences_end(tiny_model, adapters):
    async with running_engine(tiny_model, max_loaded_loras=1, max_running_requests=1) as engine:
        (old,) = await load_all(engine, adapters[3:4])
        with pytest.raises(InvalidRequest, match="unload one, or raise --max-loaded-loras"):
            await engine.adapters.check(str(adapters[1]))
        expected = await generate(engine, PROMPT, 8, old)
        gate = StepGate(SimpleNamespace(engine=engine))
        running, waiting = await submit(engine, PROMPT), await submit(engine, PROMPT, 8, old)

        engine.adapters.unload(old)
        assert not engine.adapters.ids
        with pytest.raises(Unavailable):
            await submit(engine, PROMPT, 8, old)
        with pytest.raises(InvalidRequest, match="wait for an unloaded"):
            await engine.adapters.load(str(adapters[1]))
        assert await engine.adapters.load("/no/longer/there", expected=old) == old
        engine.adapters.unload(old)
        gate.allow()
        await running.done
        assert await waiting.done == expected

        await idle(engine)
        (new,) = await load_all(engine, adapters[1:2])  # smaller, so nothing old may show through
        tokens = await generate(engine, PROMPT, 8, new)
        with pytest.raises(InvalidRequest, match="not a folder"):
            await engine.adapters.load("/no/longer/there", expected=old)
    assert max(peft_errors(tiny_model, adapters[1], PROMPT, tokens)) < 1e-3


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-40])


async def test_the_id_covers_the_arithmetic_and_nothing_else(tiny_model, adapters, copy):
    async with running_engine(tiny_model) as engine:
        original = await engine.adapters.check(str(adapters[0]))
        change_config(copy, lora_dropout=0.3, base_model_name_or_path="elsewhere")
        assert await engine.adapters.check(str(copy)) == original
        change_config(copy, lora_alpha=9)
        rescaled = await engine.adapters.check(str(copy))
        change_tensors(copy, {A_TENSOR: torch.ones(4, 72)})
        assert len({original, rescaled, await engine.adapters.check(str(copy))}) == 3
        with pytest.raises(InvalidRequest, match="has changed"):
            await engine.adapters.load(str(copy), expected=original)
        assert not engine.adapters.ids


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # as on a GPU, it saturates
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|tied)")
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # peft's own second copies
@pytest.mark.parametrize(
    ("backend", "lora"),
    [
        ("cpu", {}),
        ("cpu", {"ensure_weight_tying": True}),
        ("triton", {}),
        ("cpu", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("cpu", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("cpu", SAVED_AND_TIED),
        ("triton", SAVED_AND_TIED),
    ],
)
async def test_tied_and_scaled_embeddings_as_peft_saves_them(tmp_path, backend, lora):
    """By default it saves the model's own tables too."""
    folder, prompt = CASES["gemma"].save(tmp_path), PROMPT[:5]
    lora = {"target_modules": ["embed_tokens", "lm_head"], "save_tables": True} | lora
    adapter = save_tiny_adapter(tmp_path / "adapter", folder, **lora)
    names = load_file(adapter / "adapter_model.safetensors")
    assert any("base_layer" in name or "original_module" in name for name in names)
    async with running_engine(folder, backend=backend, disable_cuda_graph=True) as engine:
        tokens = await generate(engine, prompt, 3, await engine.adapters.load(str(adapter)))
    assert max(peft_errors(folder, adapter, prompt, tokens)) < 1e-3


async def test_saved_tables_are_bounded_and_an_unloaded_adapters_make_room(tiny_model, adapters):
    plain, both, head = adapters[0], adapters[3], adapters[4]
    async with running_engine(tiny_model, max_lora_tables=2) as engine:
        first, second = await load_all(engine, [plain, both])
        await generate(engine, PROMPT, 4, second)  # so its step is captured before the next load
        with pytest.raises(InvalidRequest, match="needs --max-lora-tables 3, and it is 2"):
            await engine.adapters.check(str(head))
        await idle(engine)
        for each in (first, second):
            engine.adapters.unload(each)
        (third,) = await load_all(engine, [head])  # into the slot of the one that has no tables
        tokens = await generate(engine, PROMPT, 4, third)
        tables = engine.decoder.adapters.tables.by_module.values()
        assert sum(len(each.matrices) for each in tables) == 1
        with pytest.raises(InvalidRequest, match="--max-lora-tables 3"):
            await engine.adapters.load(str(both), expected=second)
    assert max(peft_errors(tiny_model, head, PROMPT, tokens)) < 1e-3


async def test_the_id_covers_a_saved_table(tiny_model, adapters, tmp_path):
    copy = shutil.copytree(adapters[3], tmp_path / "adapter")
    async with running_engine(tiny_model, disable_cuda_graph=True) as engine:
        original = await engine.adapters.check(str(copy))
        change_tensors(copy, {SAVED_HEAD: torch.ones(500, 72)})
        assert await engine.adapters.check(str(copy)) != original
        change_tensors(copy, {SAVED_HEAD: torch.full((500, 72), torch.inf)})
        with pytest.raises(InvalidRequest, match="lm_head holds NaN, infinity"):
            await engine.adapters.check(str(copy))


def test_a_gpu_sets_tables_aside_only_if_asked_and_reuses_them(monkeypatch):
    intercept_launches(monkeypatch)
    decoder = meta_decoder(adapter_slots=2)
    assert not decoder.adapters.tables.by_module
    bank = TableBank(decoder.spec, decoder.kernels, slots=2, capacity=1)
    for slot in (0, 1, 0):
        bank.install(slot, {"lm_head": torch.ones(250, 72)})
        assert bank.by_module["lm_head"].matrices[slot].is_meta
        bank.release(slot)


def with_config(**changes):
    return lambda folder: change_config(folder, **changes)


def with_tensor(name, tensor):
    return lambda folder: change_tensors(folder, {name: tensor})


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (with_config(use_dora=True), "use_dora"),
        (with_config(modules_to_save=["lm_head"]), "lacks the tensor of lm_head"),
        (with_config(modules_to_save="lm_head"), "list of module names"),
        (with_tensor("base_model.model.model.norm.weight", torch.ones(72)), "modules_to_save"),
        (with_config(bias="all"), "bias"),
        (with_config(lora_bias=True), "lora_bias"),
        (with_config(init_lora_weights="pissa"), "pissa"),
        (with_config(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (with_config(peft_type="IA3"), "IA3"),
        (with_config(r=65), "--max-lora-rank"),
        (with_config(r="4"), "positive integer"),
        (with_config(r=3), "its rank"),
        (with_config(lora_alpha=None), "lora_alpha"),
        (with_config(rank_pattern={"(": 2}), "rank_pattern"),
        (with_config(alpha_pattern=[2]), "alpha_pattern"),
        (with_tensor(A_TENSOR, None), "lacks the tensor"),
        (with_tensor(A_TENSOR, torch.ones(4, 64)), "trained on this model"),
        (with_tensor(A_TENSOR, torch.ones(4, 72).int()), "I32"),
        (with_tensor(A_TENSOR, torch.ones(4, 72).fill_diagonal_(torch.nan)), "NaN"),
        (with_tensor(A_TENSOR.replace(".0.", ".2."), torch.ones(4, 72)), "layers.2"),
        (with_tensor("base_model.model.lm_head.lora_A.weight", torch.ones(4, 72)), "lm_head"),
        (with_tensor("base_model.model.lm_head.weight", torch.ones(500, 72)), "differs from the"),
        (with_tensor("base_model.model.lm_head.weight", torch.ones(502, 72)), "tokens were added"),
        (lambda folder: cut_off(folder / "adapter_model.safetensors"), "cut off"),
        (lambda folder: cut_off(folder / "adapter_config.json"), "adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "safetensors"),
        (shutil.rmtree, "not a folder"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(tiny_model, copy, spoil, named):
    spoil(copy)
    async with running_engine(tiny_model, disable_cuda_graph=True) as engine:
        for call in (engine.adapters.check, engine.adapters.load):
            with pytest.raises(InvalidRequest) as caught:
                await call(str(copy))
            assert named in caught.value.message.replace(str(copy), "")
        assert not engine.adapters.ids
