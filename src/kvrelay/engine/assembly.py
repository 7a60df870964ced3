"""Builds an engine from a model's folder and the flags."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kvrelay.cache.pages import PageCache
from kvrelay.engine.loop import EngineLimits, StepLoop
from kvrelay.engine.pool import KvPool, pool_pages
from kvrelay.engine.runner import ModelRunner
from kvrelay.errors import SetupError
from kvrelay.kernels.selection import select_kernels
from kvrelay.models.checkpoint import Checkpoint, read_config, stored_dtype
from kvrelay.models.decoder import Decoder
from kvrelay.models.families import decoder_spec
from kvrelay.models.weights import load_weights
from kvrelay.scheduler.scheduler import Scheduler, SchedulerConfig
from kvrelay.settings import EngineSettings

# Prompt rows in a step: alone, and beside decode rows, whose streams wait for the whole step.
_CHUNK_ROWS = {"cpu": (256, 64), "cuda": (4096, 512)}


@dataclass(frozen=True)
class LoadedEngine:
    loop: StepLoop
    pool: KvPool
    backend: str
    weights_id: str  # covers the checkpoint's content and the arithmetic that its config sets
    page_format: str  # workers can exchange pages only if this and `weights_id` are equal

    @property
    def model_id(self) -> str:
        return f"{self.weights_id} {self.page_format}"


def load_engine(folder: Path, settings: EngineSettings) -> LoadedEngine:
    config = read_config(folder)
    spec = decoder_spec(config)
    if (settings.context_length or 0) > spec.context_length:
        raise SetupError(f"Lower --context-length to the model's {spec.context_length} or less.")
    checkpoint = Checkpoint(folder)
    weights_id = hashlib.sha256(f"{checkpoint.content_hash()} {spec}".encode()).hexdigest()[:32]
    spec = replace(spec, context_length=settings.context_length or spec.context_length)

    dtype = stored_dtype(config) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kernels = select_kernels(settings, dtype)
    decoder = Decoder(spec, load_weights(checkpoint, spec, kernels), kernels)
    pool = KvPool(spec, kernels, pool_pages(decoder, settings), settings.page_size)
    page_format = (
        f"weights={kernels.weight_dtype} kv={kernels.kv_dtype} layout={kernels.kv_layout} "
        f"page_size={settings.page_size}"
    ).replace("torch.", "")

    chunk_rows, mixed_chunk_rows = _CHUNK_ROWS[kernels.device.type]
    chunk_rows = settings.chunked_prefill_size or chunk_rows
    scheduling = SchedulerConfig(
        page_size=settings.page_size,
        max_running=settings.max_running_requests,
        chunk_rows=chunk_rows,
        mixed_chunk_rows=min(chunk_rows, mixed_chunk_rows),
        policy=settings.schedule_policy,
        reuse_prefixes=not settings.disable_radix_cache,
    )
    limits = EngineLimits(
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        pool_tokens=pool.pages * pool.page_size,
        max_queued=settings.max_queued_requests,
    )
    loop = StepLoop(
        Scheduler(scheduling, PageCache(pool.pages)),
        ModelRunner(decoder, pool, scheduling, replay=not settings.disable_cuda_graph),
        limits,
        overlap=not settings.disable_overlap_schedule,
    )
    return LoadedEngine(loop, pool, kernels.name, weights_id, page_format)
