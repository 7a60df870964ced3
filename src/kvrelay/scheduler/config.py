"""The scheduler's limits, as derived from the flags and the model."""

from dataclasses import dataclass
from typing import Literal

SchedulePolicy = Literal["fcfs", "lpm"]  # first come, first served; or longest prefix match


@dataclass(frozen=True)
class SchedulerConfig:
    page_size: int
    max_running: int
    chunk_rows: int  # the token budget of chunked prefill: max prompt rows in a step
    # The budget, draft tokens included, when decode rows share the step and so wait for it. It also
    # bounds the rows of logits that drafts and prompt logprobs add to a step.
    mixed_chunk_rows: int
    policy: SchedulePolicy = "lpm"
    reuse_prefixes: bool = True
    hidden_size: int = 0
    # A longer sequence uses the model's long rope table. 0 if the model has only one.
    long_rope_threshold: int = 0
