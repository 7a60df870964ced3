"""Embeddings and scores from a worker's Pool call, against transformers."""

import asyncio
import contextlib
import json
import shutil

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.rpc.channels import open_channel
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ScorerStub
from kvrelay_decode.service import DECODE
from tests.support.engines import generate, idle, running_engine
from tests.support.families import CASES, GPT
from tests.support.in_process import running_worker, until
from tests.support.tiny_models import (
    TINY_SHAPE,
    fresh_transformers_model,
    random_tokens,
    save_tiny_adapter,
    save_tiny_model,
)

PROMPT = random_tokens(75, seed=0)
CLASSIFIER = "AutoModelForSequenceClassification"
CLOSE = {"atol": 1e-3, "rtol": 0}


class Pooler:
    def __init__(self, worker, channel):
        self.engine, self._stub, self.cached_tokens = worker.engine, ScorerStub(channel), 0
        self._reconciler = worker.reconciler

    async def serve(self, folder):
        reconciler, weights_id = self._reconciler, await self.engine.weights.check(str(folder), "")
        weights = pb.WeightsSource(
            path=str(folder), id=weights_id, replaces=[self._reconciler.startup_weights]
        )
        reconciler.adopt(pb.DesiredState(epoch=reconciler.desired.epoch + 1, weights=weights))
        await until(lambda: not reconciler.is_applying)

    async def __call__(self, tokens, classify=False, **context):
        request = pb.PoolRequest(tokens=tokens, classify=classify, context=pb.RunContext(**context))
        response = await self._stub.Pool(request, timeout=120)
        self.cached_tokens = response.cached_tokens
        return torch.frombuffer(bytearray(response.vector), dtype=torch.float32)


@contextlib.asynccontextmanager
async def pooler(folder, **flags):
    async with (
        running_worker(DECODE, folder, dtype="float32", max_running_requests=8, **flags) as worker,
        open_channel(worker.address) as channel,
    ):
        yield Pooler(worker, channel)
        await idle(worker.engine)
        assert worker.engine.loop.scheduler.cache.counts().in_use == 0


def states(folder, tokens):
    model = fresh_transformers_model(folder, auto_class="AutoModel")
    return model(torch.tensor([tokens])).last_hidden_state[0]


def shape_of(family):
    return GPT if family == "gpt2" else TINY_SHAPE


def add_modules(folder, pooling, *others):
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, "2") for kind in others)]
    modules = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


async def test_a_causal_model_embeds_alike_cold_cached_chunked_and_beside_a_stream(tiny_model):
    async with pooler(tiny_model) as pool:
        cold, single = await pool(PROMPT), await pool(PROMPT[:1])
        assert torch.equal(await pool(PROMPT), cold)
        assert pool.cached_tokens == 64
        assert_close(await pool(PROMPT[:64]), states(tiny_model, PROMPT)[63], **CLOSE)
        assert pool.cached_tokens == 48
        alone = await generate(pool.engine, [1, 2], 200)
        with pytest.raises(grpc.aio.AioRpcError, match="no score head"):
            await pool(PROMPT, classify=True)
        with pytest.raises(grpc.aio.AioRpcError, match="empty"):
            await pool([])
    async with pooler(tiny_model, chunked_prefill_size=7) as pool:
        chunked, beside = await asyncio.gather(pool(PROMPT), generate(pool.engine, [1, 2], 200))
    assert torch.equal(chunked, cold)
    assert beside == alone
    assert_close(torch.stack([single, cold]), states(tiny_model, PROMPT)[[0, -1]], **CLOSE)


async def test_under_an_adapter(tiny_model, tmp_path):
    adapter = save_tiny_adapter(tmp_path, tiny_model)
    async with pooler(tiny_model) as pool:
        await pool(PROMPT)
        vector = await pool(PROMPT, adapter_id=await pool.engine.adapters.load(str(adapter)))
    model = fresh_transformers_model(tiny_model, adapter)
    expected = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1]
    assert_close(vector, expected[0, -1], **CLOSE)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gpt2"])
async def test_a_bare_model_embeds_and_does_not_generate(tmp_path, family):
    folder = save_tiny_model(tmp_path, family, auto_class="AutoModel", shape=shape_of(family))
    async with pooler(folder) as pool:
        assert_close(await pool(PROMPT), states(folder, PROMPT)[-1], **CLOSE)
        limits = pool.engine.loop.limits
        assert (limits.hidden_size, limits.generates, limits.labels) == (72, False, 0)
        with pytest.raises(InvalidRequest, match="only embeds"):
            await generate(pool.engine, PROMPT)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma2", "gpt2"])
async def test_a_classifier_scores_the_last_token_that_is_not_padding(tmp_path, family):
    config = {
        "auto_class": CLASSIFIER,
        "num_labels": 3,
        "pad_token_id": 7,
        "shape": shape_of(family),
    }
    old, new = (save_tiny_model(tmp_path / str(s), family, seed=s, **config) for s in range(2))
    async with pooler(old) as pool:
        assert pool.engine.loop.limits.labels == 3
        for folder in (old, new):
            await pool.serve(folder)
            model = fresh_transformers_model(folder, auto_class=CLASSIFIER)
            for tokens in (PROMPT, [7, *PROMPT, 7, 7], [7, 7]):
                expected = model(torch.tensor([tokens])).logits[0]
                assert_close(await pool(tokens, classify=True), expected, **CLOSE)


async def test_a_reward_model_with_two_layers_in_its_head(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2")
    head = torch.nn.Sequential(torch.nn.Linear(72, 72), torch.nn.ReLU(), torch.nn.Linear(72, 1))
    expected = head(states(folder, PROMPT)[-1]).detach()
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | head.state_dict(prefix="score."), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["Qwen2ForRewardModel"]
    (folder / "config.json").write_text(json.dumps(config))
    async with pooler(folder) as pool:
        assert_close(await pool(PROMPT, classify=True), expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "fields", "head"),
    [
        ("internlm2", {"architectures": ["InternLM2ForRewardModel"]}, "v_head"),
        (
            "xverse",
            {"architectures": ["LlamaForClassification"], "classification_out_size": 1},
            "classification_head",
        ),
    ],
)
async def test_a_score_head_of_another_name(tmp_path, name, fields, head):
    folder, weight = CASES[name].save(tmp_path), torch.randn(1, 64)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {f"{head}.weight": weight}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    expected = weight @ states(folder / "transformers", PROMPT)[-1]
    async with pooler(folder) as pool:
        assert_close(await pool(PROMPT, classify=True), expected, **CLOSE)


@pytest.mark.parametrize(
    "pooling",
    [{"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, {"pooling_mode": "mean"}],
)
async def test_mean_pooling(folder, pooling):
    add_modules(folder, pooling, "Normalize")
    async with pooler(folder) as pool:
        cold, again = await pool(PROMPT), await pool(PROMPT)
    async with pooler(folder, chunked_prefill_size=7) as pool:
        assert torch.equal(await pool(PROMPT), cold)
    assert torch.equal(again, cold)
    assert_close(cold, states(folder, PROMPT).mean(dim=0), **CLOSE)


@pytest.mark.parametrize(
    ("modules", "named"),
    [([{"pooling_mode_cls_token": True}], "cls"), ([{"pooling_mode": "mean"}, "Dense"], "Dense")],
)
async def test_other_pooling_is_refused_by_name(folder, modules, named):
    add_modules(folder, *modules)
    async with pooler(folder) as pool:  # it can still generate
        with pytest.raises(grpc.aio.AioRpcError, match=named):
            await pool(PROMPT)
    with pytest.raises(SetupError, match=named):
        async with running_engine(folder, is_embedding=True):
            pass


async def test_overrides_replace_fields_of_the_config(tiny_model):
    async with running_engine(tiny_model, '{"architectures": ["LlamaModel"]}') as engine:
        assert not engine.loop.limits.generates
    refusals = {"{": "not JSON", "[]": "JSON object", '{"is_causal": false}': "is_causal"}
    for overrides, named in refusals.items():
        with pytest.raises(SetupError, match=named):
            async with running_engine(tiny_model, overrides):
                pass
