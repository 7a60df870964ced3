"""What windows hold and transfer at published shapes, by the real layout and scheduler."""

import pytest

from kvrelay.config.cache_layout import cache_layout
from kvrelay.core.cache_groups import CacheGroups, Window
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.models.registry import decoder_spec
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Kind, Sequence

LENGTH = 32_768
SIZES = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 64}
GEMMA4 = {"architectures": ["Gemma4ForCausalLM"], "sliding_window": 1024, "attention_k_eq_v": True}
GEMMA4 |= {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0}
# A config, and what its layers need: (layers, tokens, KV heads, head size) for each kind.
MODELS = {
    "gpt-oss-120b": (
        {"architectures": ["GptOssForCausalLM"], "num_hidden_layers": 36, "sliding_window": 128}
        | {"num_key_value_heads": 8, "head_dim": 64},
        [(18, LENGTH, 8, 64), (18, 128, 8, 64)],
    ),
    "gemma-4-26B-A4B": (
        GEMMA4
        | {"num_hidden_layers": 30, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
        [(5, LENGTH, 2, 512), (25, 1024, 8, 256)],
    ),
    "gemma-4-31B": (
        GEMMA4
        | {"num_hidden_layers": 60, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
        [(10, LENGTH, 4, 512), (50, 1024, 16, 256)],
    ),
}


def run(scheduler, sequence, until):
    scheduler.submit(sequence)
    scheduler.admit()
    while not until():
        step = scheduler.schedule()
        scheduler.commit(step, [1] * len(step.draws))


@pytest.mark.parametrize("name", MODELS)
def test_a_long_sequence_holds_and_transfers_little_more_than_its_layers_need(name):
    fields, kinds = MODELS[name]
    layout = cache_layout(decoder_spec(SIZES | fields), page_size=16, item_bytes=2, ranks=1)
    needed = sum(layers * tokens * heads * dim * 2 * 2 for layers, tokens, heads, dim in kinds)
    config = SchedulerConfig(16, 1, chunk_rows=4096, mixed_chunk_rows=512, groups=layout.groups)

    prefill = Scheduler(config, PageCache(config.peak_pages(LENGTH)))
    prompt = Sequence(Kind.PREFILL, [0] * LENGTH)
    run(prefill, prompt, lambda: prompt.num_computed == len(prompt.tokens))
    sent = len(prompt.pages) + len(prefill.kv_manager.tails.offered_pages(prompt, 0))

    decode = Scheduler(config, PageCache(config.peak_pages(LENGTH)))
    stream = Sequence(Kind.GENERATE, [0] * (LENGTH - 40), SamplingParams(100))
    run(decode, stream, lambda: len(stream.tokens) == LENGTH)

    reader = Scheduler(config, PageCache(config.peak_pages(LENGTH)))
    run(reader, Sequence(Kind.GENERATE, [0] * LENGTH, pull_threshold=1), lambda: True)
    for pages in (sent, decode.cache.counts().in_use, reader.cache.counts().in_use):
        assert 0.99 < pages * layout.page_bytes / needed < 1.15


def test_the_windows_of_a_long_prompt_do_not_flush_the_cache():
    groups = CacheGroups((Window(32, is_chunked=False, width=10),))
    scheduler = Scheduler(SchedulerConfig(16, 1, 64, 64, groups=groups), PageCache(600))

    def answer(tokens):
        sequence = Sequence(Kind.GENERATE, list(tokens), SamplingParams(1))
        run(scheduler, sequence, lambda: sequence.finish)

    answer(range(100))
    answer([7] * 4000)  # whose windows pass over 2,500 pages
    answer(range(100))
    assert scheduler.kv_manager.hit_tokens["pool"] == 96
