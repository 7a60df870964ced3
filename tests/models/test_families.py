"""Each family against transformers, across a page transfer and past any sliding window."""

import json

import pytest

from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import logprob_errors, random_tokens, save_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama, biases, shards": {"attention_bias": True, "mlp_bias": True, "shard_size": "100KB"},
    "llama, tied, llama3 rope": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "llama, linear rope, no gqa": {
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        "num_key_value_heads": 4,
    },
    "mistral, window": {"family": "mistral", "sliding_window": 10},
    "mistral, no window": {"family": "mistral", "sliding_window": None},
    "qwen2, window off": {"family": "qwen2", "sliding_window": 10, "max_window_layers": 0},
    "qwen2, window in one layer": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 10,
        "max_window_layers": 1,
    },
}


async def assert_matches_transformers(folder, backend):
    prompt = random_tokens(53, seed=1)
    options = {"backend": backend, "dtype": "float32", "chunked_prefill_size": 24}
    async with in_process_cluster(folder, **options) as cluster:
        answer = await cluster.generate(prompt, 14, temperature=1.0)
    assert answer.route.transferred_tokens == 52
    assert max(logprob_errors(folder, prompt, answer.tokens)) < 0.005


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
async def test_a_family_matches_transformers(tmp_path, variant, backend):
    await assert_matches_transformers(save_tiny_model(tmp_path, **VARIANTS[variant]), backend)


async def test_the_triton_back_end_generates_across_the_split(tmp_path):
    folder = save_tiny_model(tmp_path, **VARIANTS["qwen2, window in one layer"])
    await assert_matches_transformers(folder, "triton")


@pytest.mark.parametrize("variant", ["llama, tied, llama3 rope", "qwen2, window in one layer"])
async def test_a_config_in_the_older_spelling(tmp_path, variant):
    path = save_tiny_model(tmp_path, **VARIANTS[variant]) / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))
    await assert_matches_transformers(tmp_path, "cpu")
