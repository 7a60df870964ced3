"""--dtype and --kv-cache-dtype, across the split."""

import statistics

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import logprob_errors, random_tokens

PROMPT = random_tokens(37, seed=3)
FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def transformers_logprobs_with_rounded_kv(folder, output, kv_dtype):
    def attention(module, queries, keys, values, *arguments, **options):
        rounded = (each.to(kv_dtype).float() for each in (keys, values))
        return AttentionInterface()["sdpa"](module, queries, *rounded, *arguments, **options)

    AttentionInterface.register("rounded", attention)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounded")
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPT + output[:-1]])).logits
    return logits[0, -len(output) :].log_softmax(dim=-1)[range(len(output)), output].tolist()


@pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kv_cache_dtype", FP8)
async def test_fp8_pages_travel_as_stored(tiny_model, backend, kv_cache_dtype):
    options = {"backend": backend, "dtype": "float32", "kv_cache_dtype": kv_cache_dtype}
    async with in_process_cluster(tiny_model, transport="nixl", **options) as cluster:
        tokens = (await cluster.generate(PROMPT, 3, temperature=1.0)).tokens
    # Three pages, of 2 heads, 2 layers, keys and values, 16 tokens and 16 bytes.
    assert cluster.decode.puller.counters.bytes == {"nixl": 3 * 2 * 2 * 2 * 16 * 16}

    output = [token.id for token in tokens]
    expected = transformers_logprobs_with_rounded_kv(tiny_model, output, FP8[kv_cache_dtype])
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=0.005)
    assert max(logprob_errors(tiny_model, PROMPT, tokens)) > 0.005  # so the rounding is there


@pytest.mark.parametrize("kv_cache_dtype", FP8)
async def test_placement_changes_no_bit_with_fp8(tiny_model, kv_cache_dtype):
    answers = []
    for options in ({"colocated": True}, {"chunked_prefill_size": 5}):
        async with in_process_cluster(tiny_model, kv_cache_dtype=kv_cache_dtype, **options) as c:
            answers.append((await c.generate(PROMPT, 30, temperature=1.0)).tokens)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_sixteen_bit_weights(tiny_model, tmp_path, backend, dtype):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=getattr(torch, dtype))
    model.save_pretrained(tmp_path)
    async with in_process_cluster(tmp_path, backend=backend) as cluster:
        tokens = (await cluster.generate(PROMPT, 20, temperature=1.0)).tokens
    assert f"weights={dtype} kv=float16" in cluster.decode.description.page_format
    errors = logprob_errors(tmp_path, PROMPT, tokens)
    assert max(errors) < 0.15
    assert statistics.mean(errors) < 0.02
