"""The forward pass and sampling of one step on one rank, eagerly or by replaying a graph.

A graph is whatever `Kernels.capture` returns: a CUDA graph on a GPU, and a recorded list of C calls
on a CPU.
"""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kvrelay.engine.cross_attention import SplitStep
from kvrelay.engine.input_buffers import DirectWriter, StepBuffers, as_tensor, host_batch
from kvrelay.engine.memory_pool import KvPool
from kvrelay.engine.tail_buffers import TailBuffers
from kvrelay.kernels.batch import NO_ADAPTER, CrossAttentionRows, ForwardBatch
from kvrelay.kernels.devices import uploaded
from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.sampling.sampler import LastTokens, Samples, sample
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.step import Step

_MAX_GRAPH_ROWS = 256  # past this, launching kernels is a small part of a step
_MAX_DIRECT_ROWS = 32
_MAX_PREFILL_GRAPHS = 64  # each holds its calls, and no activations

_DecodeGraph = Callable[[], tuple[Tensor, Tensor]]  # returns hidden states and logits
# The hidden states of a step's draws, and this rank's logits if any draw needs them.
_Outputs = tuple[Tensor | None, Tensor | None]


def graph_batch_sizes(kernels: Kernels[Any], config: SchedulerConfig) -> list[int]:
    """The sizes that decode steps are padded to and captured at, largest first."""
    counts = range(1, min(config.max_running, _MAX_GRAPH_ROWS) + 1)
    return sorted({size for rows in counts if (size := kernels.graph_size(rows))}, reverse=True)


class ModelRunner:
    """Queues work on the device and never waits for it. Every rank runs the same steps, but only
    rank 0 has their draws, and samples."""

    def __init__(self, decoder: Decoder[Any], pool: KvPool, config: SchedulerConfig) -> None:
        self.decoder = decoder
        self.last_progress = time.monotonic()
        self._kernels = decoder.kernels
        self._pool = pool
        self._config = config
        self._shapes = decoder.attention_shapes(pool.page_size, pool.layout.full_layers)
        # By batch size, and by whether any row has an adapter.
        self._decode_graphs: dict[tuple[int | None, bool], _DecodeGraph] = {}
        self._prefill_graphs = PrefillGraphs(decoder, pool.layers, self._note_progress)
        is_alone = decoder.is_replayable and not decoder.collectives
        self._has_host_graphs = self._kernels.graphs_run_on_host and is_alone
        self._direct_writers: dict[int, DirectWriter] = {}  # by batch size
        self._last_draws: Tensor | None = None

        sequences = self._kernels.graph_size(config.max_running) or config.max_running
        longest_table = -(-decoder.spec.context_length // pool.page_size)
        groups, device = pool.layout.groups, self._kernels.device
        # With a recurrent state, a decode row may come with the repeat of the one before.
        rows = config.chunk_rows + sequences * (2 if groups.state_pages else 1)
        rows += config.max_bidirectional_rows
        self._buffers = StepBuffers(rows, sequences, config.max_running * longest_table, device)
        self._tail_buffers = None
        if groups.has_tail:
            self._tail_buffers = TailBuffers(pool.layout, config, rows, sequences, device)
        if decoder.axes:
            decoder.axes.reserve(rows)

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        for size in graph_batch_sizes(self._kernels, self._config):
            batch = self._capture_decode_graph(size, with_adapters=False)
            if self._has_host_graphs and size <= _MAX_DIRECT_ROWS:
                self._direct_writers[size] = DirectWriter(batch)

    @torch.inference_mode()
    def execute(self, step: Step, last: LastTokens = tuple) -> Samples | None:
        """`last` gives the previous step's tokens, for which only logits processors ask."""
        self._note_progress()
        if step.extras.cross_prefixes:
            states, logits = self._forward_with_cross_attention(step)
        else:
            states, logits = self._forward(step, None)

        # Either collective also keeps rank 0 from finishing before the others have their KV.
        if collectives := self.decoder.collectives:
            if logits is None:
                collectives.barrier()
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

    def _forward_with_cross_attention(self, step: Step) -> _Outputs:
        split = SplitStep(step, self.decoder.adapters.slot_of, self._kernels.device)
        if cross_prefix := split.cross_prefix():
            self.decoder.store_cross_prefix(cross_prefix, self._pool.layers)
        if not split.text.tokens:
            return None, None
        return self._forward(split.text, split.attending_rows())

    def _forward(self, step: Step, crossing: CrossAttentionRows | None) -> _Outputs:
        rows, draws, extras = len(step.tokens), len(step.draw_rows), step.extras
        is_decode = rows == draws and step.max_rows == 1 and not (extras.embeds or crossing)
        is_plain = not (extras or crossing)
        if is_decode and is_plain and (direct := self._direct_writers.get(rows)):
            direct.write(step, self._last_draws)
            if self._tail_buffers:
                self._tail_buffers.write(step, 0)
            return self._decode_graphs[rows, False]()

        device = self._kernels.device
        size = self._kernels.graph_size(rows) if is_decode else None
        replayed = (size, False) in self._decode_graphs
        graph = size, bool(extras.adapter_rows)
        if replayed and size and graph not in self._decode_graphs:
            self._capture_decode_graph(size, with_adapters=True)  # most workers never need one
        batch = self._prepare_inputs(step, size - rows if replayed and size else 0, replayed)
        batch.crossing = crossing
        if min(step.tokens) < 0:
            self._resolve_future_tokens(batch.tokens)
        if extras.mrope_rows and self.decoder.axes:
            mrope_rows = uploaded(as_tensor(extras.mrope_rows), device)
            positions = uploaded(as_tensor(extras.mrope_positions), device)
            self.decoder.axes.place(
                batch.positions, mrope_rows, positions.view(len(mrope_rows), -1)
            )
        if replayed:
            padded_states, logits = self._decode_graphs[graph]()
            return padded_states, logits[:draws]

        draw_rows = uploaded(as_tensor(step.draw_rows), device)
        # A prefill worker captures no decode graphs, and its chunks have no draws.
        wants_graph = bool(self._decode_graphs) or not draws
        if self._has_host_graphs and is_plain and wants_graph and rows <= _MAX_GRAPH_ROWS:
            states = self._prefill_graphs.hidden_states(batch, draw_rows)
        else:
            states = self._hidden_states(batch, draw_rows)
        if states is None or draws == step.pooled_rows:
            return states, None
        adapters = None if batch.adapters is None else batch.adapters[draw_rows]
        return states, self.decoder.logits(states, adapters)

    def _prepare_inputs(
        self, step: Step, padding: int, replayed: bool, with_adapters: bool = False
    ) -> ForwardBatch:
        host = host_batch(step, padding, self.decoder.adapters.slot_of)
        if with_adapters:
            host.adapters = torch.full_like(host.tokens, NO_ADAPTER)
        batch = self._buffers.write(host)
        if self._tail_buffers:
            self._tail_buffers.write(step, padding)
            batch.by_layer = self._tail_buffers.by_layer(batch)
        self._kernels.plan_attention(batch, host, self._shapes, replayed)
        return batch

    def _resolve_future_tokens(self, tokens: Tensor) -> None:
        """Fill in the tokens that the last step sampled, without their passing through the host."""
        if self._last_draws is not None:
            drawn = self._last_draws[(~tokens).clamp(min=0)]
            tokens.copy_(torch.where(tokens < 0, drawn, tokens))
        if self.decoder.collectives:
            self.decoder.collectives.broadcast(tokens)

    def _capture_decode_graph(self, size: int, with_adapters: bool) -> ForwardBatch:
        """Of a step of padding: a capture may run it, and a real one would advance its states."""
        batch = self._prepare_inputs(Step(self._pool.page_size), size, True, with_adapters)

        def decode() -> tuple[Tensor, Tensor]:
            states = self._hidden_states(batch, None)
            assert states is not None
            return states, self.decoder.logits(states, batch.adapters)

        self._decode_graphs[size, with_adapters] = self._kernels.capture(decode)
        return batch

    def _hidden_states(self, batch: ForwardBatch, rows: Tensor | None) -> Tensor | None:
        return self.decoder.hidden_states(batch, self._pool.layers, rows, self._note_progress)

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()


class PrefillGraphs:
    """CPU graphs of steps with prompt rows.

    Between two kernels, Python finds the caches cold and may wait for the GIL. Recording a step
    costs little more than that, so each shape is captured when it first comes.
    """

    def __init__(
        self, decoder: Decoder[Any], kv_layers: Sequence[Tensor], on_layer: Callable[[], None]
    ) -> None:
        self._decoder = decoder
        self._kv_layers = kv_layers
        self._on_layer = on_layer
        self._graph = lru_cache(_MAX_PREFILL_GRAPHS)(lambda *shape: self._capture())
        self._batch: ForwardBatch  # of the running step
        self._rows = torch.empty(0)  # those that it is asked for
        self._states: Tensor | None = None  # and its result

    def hidden_states(self, batch: ForwardBatch, rows: Tensor) -> Tensor | None:
        """As the decoder's, for a batch of plain tokens in the step buffers."""
        self._batch, self._rows = batch, rows
        replay = self._graph(len(batch.tokens), len(batch.kv_lengths), len(rows) > 0)
        self._states = None
        replay()
        return self._states

    def _capture(self) -> Callable[[], None]:
        batch, rows = self._batch, None if len(self._rows) else self._rows
        kernels, anything = self._decoder.kernels, torch.zeros(1)

        def on_layer() -> None:
            """A replay may run for minutes, so it still reports each layer."""
            kernels.apply_in_place(lambda _: self._on_layer(), anything)

        def step() -> None:
            """A result would keep its block from every other replay, so rows are copied out."""
            states = self._decoder.hidden_states(batch, self._kv_layers, rows, on_layer)
            if states is not None:
                kernels.apply_in_place(self._copy_out, states)

        return kernels.capture(step)

    def _copy_out(self, states: Tensor) -> None:
        self._states = states[self._rows]
