"""Queues a step's work on one rank's device, and never waits for it. The same on CPU and GPU."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvrelay.engine.buffers import StepBuffers, as_tensor, host_batch
from kvrelay.engine.direct import DirectBatch
from kvrelay.engine.leads import SplitStep
from kvrelay.engine.pool import KvPool
from kvrelay.engine.prompt_replays import PromptReplays
from kvrelay.kernels.devices import uploaded
from kvrelay.kernels.interface import Batch, Crossing, Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.sampling.sampler import LastTokens, Samples, sample
from kvrelay.scheduler.batching import SchedulerConfig
from kvrelay.scheduler.step import Step

_MOST_REPLAYED_ROWS = 256  # past this, launching kernels is a small part of a step
_MOST_DIRECT_ROWS = 32


def replay_sizes(kernels: Kernels[Any], config: SchedulerConfig) -> list[int]:
    """The sizes that decode steps are padded to and captured at, largest first."""
    counts = range(1, min(config.max_running, _MOST_REPLAYED_ROWS) + 1)
    return sorted({size for rows in counts if (size := kernels.replay_size(rows))}, reverse=True)


class Executor:
    """Every rank enqueues the same steps. Only rank 0 knows their draws, and samples."""

    def __init__(self, decoder: Decoder[Any], pool: KvPool, config: SchedulerConfig) -> None:
        self.decoder = decoder
        self.last_progress = time.monotonic()
        self._kernels = decoder.kernels
        self._pool = pool
        self._config = config
        self._shapes = decoder.attention_shapes(pool.page_size)
        # By size, and by whether any row has an adapter. Each gives states and logits.
        self._replays: dict[tuple[int | None, bool], Callable[[], tuple[Tensor, Tensor]]] = {}
        is_alone = decoder.is_replayable and not decoder.collectives
        self._is_on_host = self._kernels.replays_on_host and is_alone
        self._direct: dict[int, DirectBatch] = {}  # by rows
        self._prompt_replays = PromptReplays(decoder, pool.layers, self._note_progress)
        self._last_draws: Tensor | None = None

        sequences = self._kernels.replay_size(config.max_running) or config.max_running
        longest_table = -(-decoder.spec.context_length // pool.page_size)
        self._buffers = StepBuffers(
            rows=config.chunk_rows + sequences,
            sequences=sequences,
            pages=config.max_running * longest_table,
            device=self._kernels.device,
        )
        if decoder.axes:
            decoder.axes.reserve(config.chunk_rows + sequences)

    @torch.inference_mode()
    def capture_decode_steps(self) -> None:
        """The captured steps hold only padding, and write nothing."""
        for size in replay_sizes(self._kernels, self._config):
            self._replay(batch := self._load(Step(self._pool.page_size), size, replayed=True))
            if self._is_on_host and size <= _MOST_DIRECT_ROWS:
                self._direct[size] = DirectBatch(batch)

    @torch.inference_mode()
    def enqueue(self, step: Step, last: LastTokens = tuple) -> Samples | None:
        self._note_progress()
        states, logits = self._run_with_leads(step) if step.leads else self._run(step)

        # Either collective also keeps rank 0 from finishing before the others have their KV.
        if collectives := self.decoder.collectives:
            if logits is None:
                collectives.join()
            else:
                logits = collectives.gather_logits(logits, self.decoder.spec.vocab_size)
        if states is None or not step.draws:
            return None
        if logits is None:
            samples = Samples.blank(len(step.draws), self._kernels.device)
        else:
            samples = sample(self._kernels, logits, step.draws, last)
        self._last_draws = samples.tokens
        return samples.with_states(states, step.draws)

    def _run_with_leads(self, step: Step) -> tuple[Tensor | None, Tensor | None]:
        split = SplitStep(step, self.decoder.adapters.slot_of, self._kernels.device)
        if lead := split.lead():
            self.decoder.store_lead(lead, self._pool.layers)
        return self._run(split.text, split.crossing()) if split.text.tokens else (None, None)

    def _run(
        self, step: Step, crossing: Crossing | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The hidden states of its draws, and this rank's logits if any draw needs them."""
        rows, draws = len(step.tokens), len(step.draw_rows)
        is_decode = rows == draws and step.most_rows == 1 and not (step.embeds or crossing)
        is_plain = not (step.embeds or crossing or step.adapter_rows or step.placed_rows)
        if is_decode and is_plain and (direct := self._direct.get(rows)):
            direct.write(step, self._last_draws)
            return self._replay(direct.batch)()
        size = self._kernels.replay_size(rows) if is_decode else None
        replayed = (size, False) in self._replays
        batch = self._load(step, size - rows if replayed and size else 0, replayed)
        if min(step.tokens) < 0:
            self._settle(batch.tokens)
        if step.placed_rows and self.decoder.axes:
            arrays = step.placed_rows, step.placed_positions
            placed, positions = (uploaded(as_tensor(each), self._kernels.device) for each in arrays)
            self.decoder.axes.place(batch.positions, placed, positions.view(len(placed), -1))
        if crossing:
            batch = replace(batch, crossing=crossing)
        if replayed:
            padded_states, logits = self._replay(batch)()
            return padded_states, logits[:draws]
        draw_rows = uploaded(as_tensor(step.draw_rows), self._kernels.device)
        # A prefill worker captures no decode steps, and its chunks draw nothing.
        is_wanted = bool(self._replays) or not draws
        if self._is_on_host and is_plain and is_wanted and rows <= _MOST_REPLAYED_ROWS:
            states = self._prompt_replays.hidden_states(batch, draw_rows)
        else:
            states = self._states(batch, draw_rows)
        if states is None or draws == step.pooled_rows:
            return states, None
        return states, self.decoder.logits(states)

    def _replay(self, batch: Batch) -> Callable[[], tuple[Tensor, Tensor]]:
        """Steps with adapters are captured on first use, since most workers never run one."""

        def decode() -> tuple[Tensor, Tensor]:
            states = self._states(batch, None)
            assert states is not None
            return states, self.decoder.logits(states)

        key = len(batch.tokens), batch.adapters is not None
        if key not in self._replays:
            self._replays[key] = self._kernels.capture(decode)
        return self._replays[key]

    def _load(self, step: Step, padding: int, replayed: bool) -> Batch:
        host = host_batch(step, padding, self.decoder.adapters.slot_of)
        batch = self._buffers.write(host)
        self._kernels.plan_attention(batch, host, self._shapes, replayed)
        return batch

    def _settle(self, tokens: Tensor) -> None:
        """Fill in the tokens that the last step drew, without their passing through the host."""
        if self._last_draws is not None:
            drawn = self._last_draws[(~tokens).clamp(min=0)]
            tokens.copy_(torch.where(tokens < 0, drawn, tokens))
        if self.decoder.collectives:
            self.decoder.collectives.copy_from_first(tokens)

    def _states(self, batch: Batch, rows: Tensor | None) -> Tensor | None:
        return self.decoder.hidden_states(batch, self._pool.layers, rows, self._note_progress)

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()
