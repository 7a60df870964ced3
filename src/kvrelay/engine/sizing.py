"""How many KV pages the flags, or else the memory, allow."""

from array import array
from dataclasses import dataclass
from typing import Any

import torch

from kvrelay.engine.executor import Executor, replay_sizes
from kvrelay.engine.pool import KvPool
from kvrelay.errors import SetupError
from kvrelay.machine import usable_memory
from kvrelay.models.decoder import Decoder
from kvrelay.sampling.params import SamplingParams
from kvrelay.scheduler.batching import SchedulerConfig
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Step
from kvrelay.settings import EngineSettings

_CPU_POOL_SHARE = 0.1
_GPU_STATIC_SHARE = 0.9
# What a profiling step does not show: the CUDA context; then graphs' scratch, the logits of drafts,
# NCCL and fragmentation.
_CONTEXT_BYTES = 1 << 30
_SLACK_BYTES = 1 << 30
_TOWER_BYTES = 2 << 30  # for a vision tower's activations: an allowance, and not a measurement


@dataclass(frozen=True)
class Room:
    """In bytes, for one rank."""

    share: float  # its part of the device's memory
    most_pool: float  # more than this would not fit
    default_pool: float


def pool_pages(
    decoder: Decoder[Any], settings: EngineSettings, config: SchedulerConfig, gpu_sharers: int
) -> int:
    probe, weights = KvPool(decoder, 1, config.page_size), decoder.weights.size
    if decoder.kernels.device.type == "cpu":
        memory = usable_memory() / decoder.shard.ranks
        room = Room(memory, memory - weights, memory * _CPU_POOL_SHARE)
    else:
        replays = (
            decoder.spec.generates and decoder.is_replayable and not settings.disable_cuda_graph
        )
        graphs = _replayed_logits_bytes(decoder, config) if replays else 0
        room = _gpu_room(decoder, probe, config, gpu_sharers, graphs)

    if settings.max_total_tokens is not None:
        pages = -(-settings.max_total_tokens // config.page_size)
        if pages * probe.page_bytes > room.most_pool:
            fit = max(0, int(room.most_pool // probe.page_bytes)) * config.page_size
            raise SetupError(f"Only {fit} tokens of KV fit in memory: lower --max-total-tokens.")
    else:
        fraction = settings.mem_fraction_static
        wanted = room.default_pool if fraction is None else fraction * room.share - weights
        pages = int(min(wanted, room.most_pool) // probe.page_bytes)
        if pages < 1:
            raise SetupError(
                f"{weights / 1e9:.1f} GB of weights leave no room for KV in {room.share / 1e9:.1f} "
                "GB: raise --mem-fraction-static or --tp-size, or lower --chunked-prefill-size "
                "or --max-loaded-loras."
            )
    return decoder.collectives.least(pages) if decoder.collectives else pages


def _replayed_logits_bytes(decoder: Decoder[Any], config: SchedulerConfig) -> int:
    """Graphs share their scratch memory, but each keeps its own result. Adapters double them."""
    rows = sum(replay_sizes(decoder.kernels, config)) * (2 if decoder.adapters.slots else 1)
    width = len(decoder.shard.vocabulary(decoder.spec.vocab_size))
    return rows * width * decoder.kernels.activation_dtype.itemsize


def _gpu_room(
    decoder: Decoder[Any], probe: KvPool, config: SchedulerConfig, sharers: int, graph_bytes: int
) -> Room:
    device = decoder.kernels.device
    torch.cuda.reset_peak_memory_stats(device)
    Executor(decoder, probe, config).enqueue(largest_step(config, decoder.spec.context_length))
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    # What is resident includes the adapters' slots.
    peak, resident = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    free, total = torch.cuda.mem_get_info(device)

    # Workers that share a GPU start together, so each keeps to its share whatever is free now.
    share = total / sharers
    unused = min(share - _CONTEXT_BYTES - resident, free)
    slack = _SLACK_BYTES + (_TOWER_BYTES if decoder.tower else 0)
    most_pool = unused - (peak - resident) - graph_bytes - slack
    return Room(share, most_pool, _GPU_STATIC_SHARE * share - decoder.weights.size)


def largest_step(config: SchedulerConfig, context_length: int) -> Step:
    """As many rows and sequences as a step can have. All of its KV goes to page 0."""
    step, prompt_rows = Step(config.page_size), config.chunk_rows
    sampling = SamplingParams(max_new_tokens=1, temperature=1.0, top_p=0.9)
    for _ in range(config.max_running):
        rows = max(1, min(prompt_rows, context_length))
        pages = array("i", [0]) * -(-rows // config.page_size)
        step.add_chunk(Sequence([0] * rows, b"", sampling, pages=pages), rows)
        prompt_rows -= rows
    return step
