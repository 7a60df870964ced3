"""Steps of the real executor, sampling included, and the least work that each needs."""

import random
import time
from array import array
from dataclasses import dataclass

import torch

from benchmarks.quantization import held_bytes
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.engine.assembly import LoadedRank
from kvrelay.layers.blocks import all_projections
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step


@dataclass(frozen=True)
class Case:
    """Each sequence runs its last `rows` of `length` tokens. One row is a decode."""

    name: str
    sequences: int
    rows: int
    length: int
    target: float | None = None  # its share of the ceiling

    @property
    def is_decode(self) -> bool:
        return self.rows == 1

    def steps(self, rank: LoadedRank) -> list[Step]:
        """A prompt is cut into the chunks that the scheduler would make."""
        size, vocabulary = rank.pool.page_size, range(rank.model_runner.decoder.spec.vocab_size)
        pages, sequences = -(-self.length // size), []
        for first in range(0, self.sequences * pages, pages):
            tokens, table = random.choices(vocabulary, k=self.length), range(first, first + pages)
            kind = Kind.GENERATE if self.is_decode else Kind.PREFILL
            sequences.append(Sequence(kind, tokens, SamplingParams(1), pages=array("i", table)))
            sequences[-1].num_scheduled = self.length - self.rows
        steps = []
        while left := self.length - sequences[0].num_scheduled:
            steps.append(Step(size))
            if self.is_decode:
                steps[-1].add_decode_rows(sequences)
            else:
                steps[-1].add_chunk(sequences[0], min(left, rank.scheduler_config.chunk_rows))
        return steps

    def bytes_read(self, rank: LoadedRank) -> float:
        """By a decode step: the weights once, as they are held, and each sequence's KV."""
        weights, pool = rank.model_runner.decoder.weights, rank.pool
        unread = 0 if weights.embedding is weights.head else weights.embedding.nbytes
        tokens = self.sequences * self.length
        return float(held_bytes(rank) - unread + tokens * pool.page_bytes / pool.page_size)

    def flops(self, rank: LoadedRank) -> float:
        """Of a prompt, with nothing for masked scores or for the last layer past its KV."""
        decoder = rank.model_runner.decoder
        spec = decoder.spec
        weights = sum(
            each.inputs.total * sum(part.total for part in each.outputs.values())
            for name, each in all_projections(spec, decoder.shard).items()
            if name.startswith("layers.")
        )
        last_qkv = spec.hidden_size * (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        seen = self.length - (self.rows - 1) / 2
        layer = weights / spec.layers + 2 * spec.heads * spec.head_dim * seen
        return float(2 * self.rows * ((spec.layers - 1) * layer + last_qkv))


def seconds(rank: LoadedRank, steps: list[Step]) -> float:
    started = time.perf_counter()
    for step in steps:
        rank.model_runner.execute(step)
    return time.perf_counter() - started


def kernel_shares(rank: LoadedRank, steps: list[Step]) -> dict[str, float]:
    """Of the time in kernels, largest first. Profiling adds a few microseconds to each call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.profiler.record_function("the first event pays for setting up"):
            pass
        seconds(rank, steps)
    events = (each for each in profile.key_averages() if each.key.startswith("kvrelay::"))
    times = {each.key.removeprefix("kvrelay::"): each.cpu_time_total for each in events}
    ranked = sorted(times, key=lambda name: -times[name])
    return {name: times[name] / sum(times.values()) for name in ranked}
