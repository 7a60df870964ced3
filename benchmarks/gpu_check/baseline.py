"""transformers' `generate` on the same shape of model, with its default attention and cache."""

import statistics
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.speed import WARM_UP_STEPS
from benchmarks.gpu_check.stage import Stage


class _Clock:
    """A streamer. It gets the prompt, then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """`generate` calls this."""


def measure_transformers(stage: Stage) -> list[float]:
    """The seconds of a decode step at each number of rows, then those of a prefill."""
    from transformers import AutoConfig, AutoModelForCausalLM

    workload = stage.workload
    config = AutoConfig.for_model(**workload.config, eos_token_id=None)
    with stage.device:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=stage.dtypes[-1]).eval()

    def generate(rows: int, length: int, new_tokens: int) -> list[float]:
        prompts, clock = torch.randint(config.vocab_size, (rows, length)).to(stage.device), _Clock()
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, max_new_tokens=new_tokens, streamer=clock)
        assert len(clock.times) == 1 + new_tokens, "generate stopped early"
        return clock.times

    seconds, steps = [], workload.decode_steps
    for rows in workload.decode_rows:
        times = generate(rows, workload.decode_context, WARM_UP_STEPS + steps)
        seconds.append((times[-1] - times[WARM_UP_STEPS]) / steps)
    prefills = [generate(1, workload.prefill_tokens, 1) for _ in range(1 + workload.repeats)]
    return [*seconds, statistics.median(end - start for start, end in prefills[1:])]
