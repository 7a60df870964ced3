"""The work that the roofline credits to a step is no more than the step needs."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.roofline.steps import Case
from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_rank


def test_a_prompts_flops_are_what_torch_counts_less_the_masked_scores(tiny_model):
    settings = EngineSettings(backend="reference", max_total_tokens=64, chunked_prefill_size=16)
    rank, case = load_rank(EngineConfig(tiny_model, settings)), Case("prompt", 1, 32, 48)
    steps, spec = case.steps(rank), rank.model_runner.decoder.spec
    assert [len(step.tokens) for step in steps] == [16, 16]
    with FlopCounterMode(display=False) as counter:
        for step in steps:
            rank.model_runner.execute(step)
    masked = len(steps) * 16 * 15 / 2 * 4 * spec.heads * spec.head_dim * (spec.layers - 1)
    assert case.flops(rank) == pytest.approx(counter.get_total_flops() - masked)
