import asyncio
import statistics

from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import logprob_errors, random_tokens, save_tiny_model

WINDOW_IN_ONE_LAYER = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}


async def test_a_tiny_model_generates_like_transformers(stream, tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2", head_dim=64, **WINDOW_IN_ONE_LAYER)
    prompts = [random_tokens(length, seed=length) for length in (5, 15, 22)]
    options = {"dtype": "float16", "chunked_prefill_size": 24, "max_running_requests": 4}

    # One worker, because Triton's interpreter cannot run on two threads at once.
    cluster = in_process_cluster(folder, "never", colocated=True, backend="flashinfer", **options)
    async with cluster as running:
        answers = await asyncio.gather(*(running.generate(prompt, 4) for prompt in prompts))

    assert stream.launched
    errors = [
        error
        for prompt, answer in zip(prompts, answers, strict=True)
        for error in logprob_errors(folder, prompt, answer.tokens)
    ]
    assert len(errors) == 12 and max(errors) < 0.15 and statistics.mean(errors) < 0.02
