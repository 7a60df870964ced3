"""Published checkpoints other than the default model's, against transformers in float32."""

import pytest

from kvrelay.config.hub import model_folder
from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import logprob_errors
from tests.support.tokenizing import load_tokenizer

TEXT = (
    "The ferry left at seven, and by the time it had cleared the breakwater the cook had sold out "
    "of everything but tea. Nobody minded much. Most of the passengers had made the crossing"
)


@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "worst", "average"),
    [("float32", 0.005, 0.005), pytest.param("auto", 0.15, 0.02, marks=pytest.mark.slow)],
)
async def test_logprobs_match_transformers(model, dtype, worst, average):
    folder = model_folder(model)
    prompt = load_tokenizer(folder).encode(TEXT)
    flags = {"dtype": dtype, "chunked_prefill_size": 24, "max_running_requests": 2}
    async with in_process_cluster(folder, **flags) as cluster:
        answer = await cluster.generate(prompt, 24, temperature=0.8)
    assert answer.route.transferred_tokens == len(prompt) - 1
    errors = logprob_errors(folder, prompt, answer.tokens)
    print(f"{model} {dtype}: worst {max(errors):.5f}, average {sum(errors) / len(errors):.5f}")
    assert max(errors) < worst
    assert sum(errors) / len(errors) < average
