"""Executes steps, in order, on a thread of its own."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay.engine.buffers import StepBuffers
from kvrelay.engine.pool import KvPool
from kvrelay.models.decoder import Decoder
from kvrelay.sampling.params import SampledToken
from kvrelay.sampling.sampler import sample
from kvrelay.scheduler.scheduler import SchedulerConfig
from kvrelay.scheduler.step import Step


class Runner(Protocol):
    last_progress: float  # on the monotonic clock

    def launch(self, step: Step) -> Future[list[SampledToken]]:
        """Resolves to a token for each draw, once all the step's KV is in the pool."""


class ModelRunner:
    def __init__(
        self, decoder: Decoder[Any], pool: KvPool, config: SchedulerConfig, replay: bool
    ) -> None:
        self.last_progress = time.monotonic()
        self._decoder = decoder
        self._kernels = decoder.kernels
        self._pool = pool
        self._may_replay = replay
        self._replays: dict[int, Callable[[], Tensor | None]] = {}
        self._last_draws: Tensor | None = None
        self._thread = ThreadPoolExecutor(1, "runner")

        sequences = max(config.max_running, self._kernels.replay_size(config.max_running) or 0)
        longest_table = min(pool.pages, -(-decoder.spec.context_length // pool.page_size))
        self._buffers = StepBuffers(
            rows=config.chunk_rows + sequences,
            sequences=sequences,
            pages=config.max_running * longest_table,
            device=self._kernels.device,
        )

    def launch(self, step: Step) -> Future[list[SampledToken]]:
        return self._thread.submit(self._execute, step)

    @torch.inference_mode()
    def _execute(self, step: Step) -> list[SampledToken]:
        self._note_progress()
        logits = self._forward(step)
        if logits is None:
            if self._kernels.device.type == "cuda":
                torch.cuda.synchronize()
            return []
        draws = [(draw.sampling, draw.position) for draw in step.draws]
        samples = sample(self._kernels, logits[: len(draws)], draws)
        self._last_draws = samples.tokens
        return samples.to_list()

    def _forward(self, step: Step) -> Tensor | None:
        rows = len(step.tokens)
        only_decodes = rows == len(step.draws)
        size = self._kernels.replay_size(rows) if only_decodes and self._may_replay else None
        self._buffers.write(step, (size or rows) - rows, self._last_draws)
        if size is not None:
            return self._replay_of(size)()
        batch = self._buffers.batch(rows, len(step.sequences), step.most_rows)
        logit_rows = self._buffers.draw_rows(len(step.draws))
        return self._decoder.forward(batch, self._pool.layers, logit_rows, self._note_progress)

    def _replay_of(self, rows: int) -> Callable[[], Tensor | None]:
        if rows not in self._replays:
            batch = self._buffers.batch(rows, rows, most_rows=1)
            self._replays[rows] = self._kernels.capture(
                lambda: self._decoder.forward(batch, self._pool.layers, None, self._note_progress)
            )
        return self._replays[rows]

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()
