"""Hidden states out, embeddings in and rescaled logprobs, against transformers."""

import asyncio
import math

import pytest
import torch
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from kvrelay.core.sampling_params import LogprobScale
from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.rpc.channels import open_channel
from kvrelay.rpc.convert import encode_scale, read_token
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import ScorerStub
from kvrelay_prefill.service import PREFILL
from tests.support.engines import PLAIN, generate, running_engine
from tests.support.in_process import running_worker
from tests.support.tiny_models import fresh_transformers_model, random_tokens

PROMPT = random_tokens(12, seed=0) * 3
EMBEDS = torch.randn(35, 72, generator=torch.Generator().manual_seed(0)) * 0.2
ZEROS = [0] * len(EMBEDS)
SCALE = LogprobScale(temperature=0.7, top_p=0.8)
SCALED = {"logprob_scale": SCALE, "top_logprobs": 200, "logprob_token_ids": tuple(range(500))}
CLOSE = {"atol": 1e-3, "rtol": 0}


@pytest.fixture(scope="module")
def model(tiny_model):
    return fresh_transformers_model(tiny_model)


def as_bytes(tensor):
    return tensor.numpy().tobytes()


def states_of(tokens):
    joined = bytearray(b"".join(token.hidden_state for token in tokens))
    return torch.frombuffer(joined, dtype=torch.float32).view(len(tokens), -1)


def assert_scaled_with_states(model, prompt, tokens):
    ids = torch.tensor([prompt + [token.id for token in tokens[:-1]]])
    output, first = model(ids, output_hidden_states=True), len(prompt) - 1
    assert_close(states_of(tokens), output.hidden_states[-1][0, first:], **CLOSE)
    tempered = TemperatureLogitsWarper(SCALE.temperature)(ids, output.logits[0, first:])
    expected = TopPLogitsWarper(SCALE.top_p)(ids, tempered).log_softmax(dim=-1)
    assert expected.isinf().any(dim=-1).all()
    for token, row in zip(tokens, expected, strict=True):
        assert_close(torch.tensor(token.logprob), row[token.id], **CLOSE)
        assert_close(torch.tensor([value for _, value in token.asked_logprobs]), row, **CLOSE)
        top = torch.tensor([value for _, value in token.top_logprobs])
        assert_close(top, row.topk(200).values, **CLOSE)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_output_tokens_with_states_and_scaled_logprobs(tiny_model, model, backend):
    async with running_engine(tiny_model, backend=backend) as engine:
        hot, within, plain = await asyncio.gather(
            generate(engine, PROMPT, temperature=5.0, hidden_states=True, **SCALED),
            generate(engine, PROMPT, 100, temperature=0.7, top_p=0.8, logprob_scale=SCALE),
            generate(engine, PROMPT),
        )
    assert_scaled_with_states(model, PROMPT, hot)
    assert any(token.logprob == -math.inf for token in hot)
    assert all(math.isfinite(token.logprob) for token in within)
    assert not any(token.hidden_state for token in plain)


async def test_prompt_tokens_with_states_and_scaled_logprobs(tiny_model, model):
    request = pb.ScoreRequest(
        tokens=PROMPT,
        start=5,
        hidden_states=True,
        **SCALED | {"logprob_scale": encode_scale(SCALE)},
    )
    async with (
        running_worker(PREFILL, tiny_model, dtype="float32", chunked_prefill_size=9) as worker,
        open_channel(worker.address) as channel,
    ):
        responses = [each async for each in ScorerStub(channel).Score(request)]
    tokens = [read_token(token) for each in responses for token in each.tokens]
    assert [token.id for token in tokens] == PROMPT[5:]
    assert_scaled_with_states(model, PROMPT[:5], tokens)


async def test_given_embeddings_with_a_repetition_penalty(tiny_model, model):
    # Token 0 would be chosen at once, unless the placeholders counted as its appearances.
    options = {"repetition_penalty": 100, "logit_bias": ((0, 30.0),)}
    async with running_engine(tiny_model) as engine:
        tokens = await generate(engine, ZEROS, embeds=as_bytes(EMBEDS), **options)
    assert tokens[0].id == 0
    assert tokens[1].id != 0
    following = model.get_input_embeddings()(torch.tensor([token.id for token in tokens[:-1]]))
    logits = model(inputs_embeds=torch.cat([EMBEDS, following])[None]).logits[0, len(EMBEDS) - 1 :]
    expected = [row[t.id] for row, t in zip(logits.log_softmax(dim=-1), tokens, strict=True)]
    assert_close(torch.tensor([token.logprob for token in tokens]), torch.stack(expected), **CLOSE)


@pytest.mark.parametrize(
    "flags",
    [{"chunked_prefill_size": 17}, {"speculative_algorithm": "ngram"}, {"max_total_tokens": 208}],
    ids=str,
)
async def test_no_bit_depends_on_the_batch_or_the_schedule(tiny_model, flags):
    requests = [
        (PROMPT, {"hidden_states": True}),
        (PROMPT[1:], {"logprob_scale": SCALE, "top_logprobs": 3}),
        (ZEROS, {"embeds": as_bytes(EMBEDS), "hidden_states": True}),
        (ZEROS[:33], {"embeds": as_bytes(EMBEDS[2:])}),  # when cached, one row is left to run
    ]
    async with running_engine(tiny_model, dtype="auto", **PLAIN) as engine:
        alone = [await generate(engine, prompt, 40, **options) for prompt, options in requests]
    async with running_engine(tiny_model, dtype="auto", **flags) as engine:
        for _ in ("cold", "cached"):
            together = (generate(engine, prompt, 40, **options) for prompt, options in requests)
            assert await asyncio.gather(*together) == alone
        assert (engine.loop.scheduler.retractions > 0) == ("max_total_tokens" in flags)


async def test_bad_embeddings_fail_their_own_request(tiny_model):
    async with running_engine(tiny_model) as engine:
        for embeds in (EMBEDS[:, :71].contiguous(), torch.cat([EMBEDS, EMBEDS[:1]])):
            with pytest.raises(InvalidRequest, match="72 numbers for each token"):
                await generate(engine, ZEROS, embeds=as_bytes(embeds))
        spoiled, beside = await asyncio.gather(
            generate(engine, ZEROS, embeds=as_bytes(EMBEDS * torch.nan), logprob_scale=SCALE),
            generate(engine, PROMPT),
            return_exceptions=True,
        )
        assert isinstance(spoiled, RequestError)
        assert beside == await generate(engine, PROMPT)
