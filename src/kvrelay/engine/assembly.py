"""Builds an engine, or one rank of it, from a model's folder and the flags."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import torch

from kvrelay.cache.pages import PageCache
from kvrelay.engine.executor import Executor
from kvrelay.engine.limits import EngineLimits
from kvrelay.engine.loop import StepLoop
from kvrelay.engine.pool import KvPool
from kvrelay.engine.profiling import StepProfiler
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.sizing import pool_pages
from kvrelay.errors import SetupError
from kvrelay.hub import model_folder
from kvrelay.kernels.selection import Needs, select_kernels
from kvrelay.models.checkpoint import Checkpoint, stored_dtype
from kvrelay.models.collectives import Collectives
from kvrelay.models.config_fields import read_config
from kvrelay.models.decoder import Decoder
from kvrelay.models.dummy import DummyCheckpoint
from kvrelay.models.families import decoder_spec
from kvrelay.models.sharding import Shard, check_divisible
from kvrelay.models.spec import DecoderSpec
from kvrelay.sampling.setup import SamplingSetup
from kvrelay.scheduler.batching import SchedulerConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import EngineSettings, GpuSettings

# Prompt rows in a step: alone, and beside decode rows, whose streams wait for the whole step.
_CHUNK_ROWS = {"cpu": (256, 64), "cuda": (4096, 512)}


@dataclass(frozen=True)
class Blueprint:
    """All that a worker's ranks must agree on."""

    folder: Path
    settings: EngineSettings
    gpus: GpuSettings = field(default_factory=GpuSettings)
    dummy_weights: bool = False
    tokenizer_path: str | None = None

    def tokenizer_folder(self) -> Path:
        return (
            model_folder(self.tokenizer_path, weights=False) if self.tokenizer_path else self.folder
        )

    def spec(self) -> DecoderSpec:
        """The model as its config has it. Raises `SetupError` if the flags do not fit it."""
        spec, settings = decoder_spec(read_config(self.folder)), self.settings
        if (settings.context_length or 0) > spec.context_length:
            raise SetupError(
                f"Lower --context-length to the model's {spec.context_length} or less."
            )
        check_divisible(spec, settings.tp_size)
        if settings.backend != "cpu" and 0 < (gpus := torch.cuda.device_count()) < settings.tp_size:
            raise SetupError(f"Each rank needs a GPU: lower --tp-size to {gpus} or less.")
        return spec


@dataclass(frozen=True)
class LoadedRank:
    executor: Executor
    pool: KvPool
    scheduling: SchedulerConfig
    weights_id: str


@dataclass(frozen=True)
class LoadedEngine:
    loop: StepLoop
    pool: KvPool  # rank 0's
    page_bytes: int  # of all heads
    profiler: StepProfiler
    sampling: SamplingSetup
    backend: str
    weights_id: str  # covers the checkpoint's content and the arithmetic that its config sets
    page_format: str  # workers can exchange pages only if this and `weights_id` are equal

    @property
    def model_id(self) -> str:
        return f"{self.weights_id} {self.page_format}"


def load_rank(blueprint: Blueprint, rank: int = 0, meeting: Path | None = None) -> LoadedRank:
    """Ranks find each other through the file `meeting`, which a lone rank does not need."""
    settings, spec = blueprint.settings, blueprint.spec()
    stored = stored_dtype(read_config(blueprint.folder))
    source = DummyCheckpoint(stored) if blueprint.dummy_weights else Checkpoint(blueprint.folder)
    weights_id = hashlib.sha256(f"{source.content_hash()} {spec}".encode()).hexdigest()[:32]
    spec = replace(spec, context_length=settings.context_length or spec.context_length)

    shard = Shard(rank, settings.tp_size)
    dtype = stored if settings.dtype == "auto" else getattr(torch, settings.dtype)
    needs = Needs(dtype, spec.head_dim)
    kernels = select_kernels(settings, needs, blueprint.gpus.base_gpu_id + rank)
    ordered = settings.deterministic or kernels.device.type == "cpu"
    collectives = Collectives(shard, kernels.device, meeting, ordered) if meeting else None
    decoder = Decoder(spec, source, kernels, shard, collectives)

    scheduling = _scheduling(settings, kernels.device)
    pages = pool_pages(decoder, settings, scheduling, blueprint.gpus.gpu_sharers)
    pool = KvPool(decoder, pages, settings.page_size)
    executor = Executor(decoder, pool, scheduling)
    if not settings.disable_cuda_graph:
        executor.capture_decode_steps()
    return LoadedRank(executor, pool, scheduling, weights_id)


def load_engine(
    blueprint: Blueprint, meeting: Path | None = None, followers: Sequence[IO[bytes]] = ()
) -> LoadedEngine:
    """Rank 0, and the loop that drives it. Each step is also written to the `followers`."""
    rank, settings = load_rank(blueprint, 0, meeting), blueprint.settings
    pool, spec, kernels = rank.pool, rank.executor.decoder.spec, rank.executor.decoder.kernels
    page_format = (
        f"weights={kernels.weight_dtype} kv={kernels.kv_dtype} layout={kernels.kv_layout} "
        f"page_size={settings.page_size}"
    ).replace("torch.", "")
    limits = EngineLimits(
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        pool_tokens=pool.pages * pool.page_size,
        max_queued=settings.max_queued_requests,
    )
    runner = ModelRunner(rank.executor, followers)
    scheduler = Scheduler(rank.scheduling, PageCache(pool.pages))
    return LoadedEngine(
        loop=StepLoop(scheduler, runner, limits, overlap=not settings.disable_overlap_schedule),
        pool=pool,
        page_bytes=pool.head_bytes * spec.kv_heads,
        profiler=runner.profiler,
        sampling=SamplingSetup(settings, spec.vocab_size, blueprint.tokenizer_folder),
        backend=kernels.name,
        weights_id=rank.weights_id,
        page_format=page_format,
    )


def _scheduling(settings: EngineSettings, device: torch.device) -> SchedulerConfig:
    chunk_rows, mixed_chunk_rows = _CHUNK_ROWS[device.type]
    chunk_rows = settings.chunked_prefill_size or chunk_rows
    return SchedulerConfig(
        page_size=settings.page_size,
        max_running=settings.max_running_requests,
        chunk_rows=chunk_rows,
        mixed_chunk_rows=min(chunk_rows, mixed_chunk_rows),
        policy=settings.schedule_policy,
        reuse_prefixes=not settings.disable_radix_cache,
    )
