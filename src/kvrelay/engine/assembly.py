"""Builds an engine, or one rank of it, from a model's folder and the flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import torch

from kvrelay.cache.pages import PageCache
from kvrelay.engine.adapters import Adapters
from kvrelay.engine.executor import Executor
from kvrelay.engine.limits import EngineLimits
from kvrelay.engine.loop import StepLoop
from kvrelay.engine.pool import KvPool
from kvrelay.engine.profiling import StepProfiler
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.sizing import pool_pages
from kvrelay.engine.updates import Hashed, ServedWeights
from kvrelay.errors import SetupError
from kvrelay.hub import model_folder
from kvrelay.kernels.selection import Needs, select_kernels
from kvrelay.machine import usable_cores
from kvrelay.models.adapter_bank import AdapterBank
from kvrelay.models.checkpoint import Checkpoint, stored_dtype
from kvrelay.models.collectives import Collectives
from kvrelay.models.config_fields import read_config
from kvrelay.models.decoder import Decoder
from kvrelay.models.dummy import DummyCheckpoint
from kvrelay.models.experts import check_expert_groups
from kvrelay.models.families import decoder_spec
from kvrelay.models.hosted.decoder import HostedDecoder, check_hosted_flags
from kvrelay.models.latent import LatentAttentionSpec
from kvrelay.models.pooling import POOLINGS, read_pooling, unsupported_pooling
from kvrelay.models.quantization.methods import (
    check_flag,
    chosen_format,
    format_name,
    published_format,
    with_quantization,
)
from kvrelay.models.sharding import Shard, check_divisible
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.tower_folder import with_tower_config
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
    overrides: str | None = None  # a JSON object, merged over config.json
    is_embedding: bool = False

    @property
    def expert_groups(self) -> int:
        """Where the roles differ in size, one with fewer ranks than --ep-size uses them all."""
        settings = self.settings
        if settings.prefill_tp_size == settings.decode_tp_size:
            return settings.ep_size
        return min(settings.ep_size, settings.tp_size)

    def tokenizer_folder(self) -> Path:
        return (
            model_folder(self.tokenizer_path, weights=False) if self.tokenizer_path else self.folder
        )

    def spec_of(self, folder: Path) -> DecoderSpec:
        config = with_quantization(folder, read_config(folder, self.overrides))
        config = with_tower_config(folder, config)
        spec = replace(decoder_spec(config), quantization=published_format(config))
        generates = spec.generates and not self.is_embedding
        return replace(spec, generates=generates, pooling=read_pooling(folder))

    def spec(self) -> DecoderSpec:
        """The model as its config has it. Raises `SetupError` if the flags do not fit it."""
        spec, settings = self.spec_of(self.folder), self.settings
        if not (spec.generates or spec.score or spec.pooling in POOLINGS):
            raise SetupError(unsupported_pooling(spec.pooling))
        longest = max(spec.longest_context or 0, spec.context_length)
        if (settings.context_length or 0) > longest:
            raise SetupError(f"Lower --context-length to the model's {longest} or less.")
        if spec.hosted:
            check_hosted_flags(spec, settings)
        check_flag(spec.quantization, settings.quantization)
        check_divisible(spec, settings.tp_size)
        check_expert_groups(spec, settings.tp_size, self.expert_groups)
        if settings.backend != "cpu" and 0 < (gpus := torch.cuda.device_count()) < settings.tp_size:
            raise SetupError(f"Each rank needs a GPU: lower --tp-size to {gpus} or less.")
        return spec


@dataclass(frozen=True)
class LoadedRank:
    executor: Executor
    pool: KvPool
    scheduling: SchedulerConfig
    weights: Hashed

    @property
    def weights_id(self) -> str:
        return self.weights.id


@dataclass(frozen=True)
class LoadedEngine:
    loop: StepLoop
    pool: KvPool  # rank 0's
    page_bytes: int  # of all heads
    profiler: StepProfiler
    sampling: SamplingSetup
    backend: str
    page_format: str  # workers can exchange pages only if this and `weights_id` are equal
    weights: ServedWeights
    adapters: Adapters
    decoder: Decoder[Any]  # rank 0's

    @property
    def weights_id(self) -> str:
        """Covers the checkpoint's content, its config, and a length that the angles depend on."""
        return self.weights.id

    @property
    def model_id(self) -> str:
        return f"{self.weights_id} {self.page_format}"


def load_rank(blueprint: Blueprint, rank: int = 0, meeting: Path | None = None) -> LoadedRank:
    """Ranks find each other through the file `meeting`, which a lone rank does not need."""
    settings, spec = blueprint.settings, blueprint.spec()
    stored = stored_dtype(read_config(blueprint.folder, blueprint.overrides))
    source = DummyCheckpoint(stored) if blueprint.dummy_weights else Checkpoint(blueprint.folder)
    weights = Hashed.of(source, spec, settings.context_length or 0)
    spec = replace(spec, context_length=settings.context_length or spec.context_length)

    shard = Shard(rank, settings.tp_size, blueprint.expert_groups)
    dtype = stored if settings.dtype == "auto" else getattr(torch, settings.dtype)
    is_latent = any(isinstance(each, LatentAttentionSpec) for each in spec.attentions)
    needs = Needs(dtype, None if is_latent else spec.head_dim)
    kernels = select_kernels(settings, needs, blueprint.gpus.base_gpu_id + rank)
    matrices = chosen_format(spec.quantization, settings.quantization, kernels)
    spec = replace(spec, quantization=matrices)
    ordered = settings.deterministic or kernels.device.type == "cpu"
    collectives = Collectives(shard, kernels.device, meeting, ordered) if meeting else None
    if collectives and collectives.least(digits := int(weights.id[:15], 16)) != digits:
        raise SetupError(f"{blueprint.folder} changed while the ranks were reading it.")
    decoder: Decoder[Any]
    if spec.hosted:
        torch.set_num_threads(settings.cpu_threads or usable_cores())  # torch does most of its work
        decoder = HostedDecoder(spec, source, kernels, shard, None)
    else:
        bank = AdapterBank(spec, shard, kernels, settings.max_loaded_loras, settings.max_lora_rank)
        decoder = Decoder(spec, source, kernels, shard, collectives, bank)

    scheduling = _scheduling(settings, kernels.device, spec.hidden_size)
    pages = pool_pages(decoder, settings, scheduling, blueprint.gpus.gpu_sharers)
    pool = KvPool(decoder, pages, settings.page_size)
    executor = Executor(decoder, pool, scheduling)
    if spec.generates and decoder.is_replayable and not settings.disable_cuda_graph:
        executor.capture_decode_steps()
    return LoadedRank(executor, pool, scheduling, weights)


def load_engine(
    blueprint: Blueprint, meeting: Path | None = None, followers: Sequence[IO[bytes]] = ()
) -> LoadedEngine:
    """Rank 0, and the loop that drives it. Each step is also written to the `followers`."""
    rank, settings = load_rank(blueprint, 0, meeting), blueprint.settings
    pool, decoder = rank.pool, rank.executor.decoder
    spec, kernels = decoder.spec, decoder.kernels
    page_format = (
        f"weights={kernels.weight_dtype} kv={kernels.kv_dtype} layout={kernels.kv_layout} "
        f"page_size={settings.page_size}"
    ).replace("torch.", "")
    if spec.hosted:
        page_format += " decoder=transformers"
    if spec.quantization:
        page_format += f" quantization={format_name(spec.quantization)}"
    runner = ModelRunner(rank.executor, followers)
    adapters = Adapters(decoder, runner, lambda: loop.sequences())
    limits = EngineLimits(
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        pool_tokens=pool.pages * pool.page_size,
        max_queued=settings.max_queued_requests,
        hidden_size=spec.hidden_size,
        generates=spec.generates,
        labels=spec.score.labels if spec.score else 0,
        adapters=adapters.ids,
        has_tower=decoder.tower is not None,
        input_vocab_size=spec.input_vocab_size,
        lead_page_size=pool.page_size if spec.cross_layers else 0,
    )
    scheduler = Scheduler(rank.scheduling, PageCache(pool.pages))
    loop = StepLoop(scheduler, runner, limits, overlap=not settings.disable_overlap_schedule)
    return LoadedEngine(
        loop=loop,
        pool=pool,
        page_bytes=pool.head_bytes * spec.kv_heads,
        profiler=runner.profiler,
        sampling=SamplingSetup(
            settings, spec.vocab_size, blueprint.tokenizer_folder, spec.hidden_size
        ),
        backend=kernels.name,
        page_format=page_format,
        weights=ServedWeights(rank.weights, decoder, runner, blueprint.spec_of),
        adapters=adapters,
        decoder=decoder,
    )


def _scheduling(
    settings: EngineSettings, device: torch.device, hidden_size: int
) -> SchedulerConfig:
    chunk_rows, mixed_chunk_rows = _CHUNK_ROWS[device.type]
    chunk_rows = settings.chunked_prefill_size or chunk_rows
    return SchedulerConfig(
        page_size=settings.page_size,
        max_running=settings.max_running_requests,
        chunk_rows=chunk_rows,
        mixed_chunk_rows=min(chunk_rows, mixed_chunk_rows),
        policy=settings.schedule_policy,
        reuse_prefixes=not settings.disable_radix_cache,
        hidden_size=hidden_size,
    )
