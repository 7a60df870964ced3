"""`Kernels` in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.config.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from kvrelay.core.step_arrays import NO_SLOT
from kvrelay.kernels.batch import NO_ADAPTER, ForwardBatch
from kvrelay.kernels.interface import Kernels, LowRank, Sampled, SamplingBatch, SavedTables
from kvrelay.kernels.quantized import Matrix, dense
from kvrelay.kernels.reference.noise import exponential_noise


def _clamped_swish(x: Tensor) -> Tensor:
    x = x.clamp(max=SWIGLU_LIMIT)
    return x * torch.sigmoid(SWIGLU_ALPHA * x)


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "clamped_swiglu": _clamped_swish,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


class DenseWeight(NamedTuple):
    matrix: Tensor
    bias: Tensor | None

    def copy_from(self, matrix: Tensor, bias: Tensor | None) -> None:
        self.matrix.copy_(matrix)
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)


class ReferenceKernels(Kernels[DenseWeight]):
    name = "reference"

    def __init__(
        self, dtype: torch.dtype, device: torch.device, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.weight_dtype = dtype
        if device.type == "cpu":  # the same roundings as the `cpu` back end
            self.activation_dtype = torch.float32
            self.kv_dtype = kv_dtype or (dtype if dtype == torch.float32 else torch.float16)
        else:
            self.activation_dtype = dtype
            self.kv_dtype = kv_dtype or dtype

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> DenseWeight:
        rounded = self._values(matrix).to(self.device, self.activation_dtype, copy=True)
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype, copy=True)
        return DenseWeight(rounded, bias)

    def overwrite(self, weight: DenseWeight, matrix: Matrix, bias: Tensor | None) -> None:
        weight.copy_from(self._values(matrix), bias)

    def _values(self, matrix: Matrix) -> Tensor:
        """A quantized matrix is held widened: it has the same values, and saves no memory."""
        return matrix.to(self.weight_dtype) if isinstance(matrix, Tensor) else dense(matrix)

    def embed(self, table: DenseWeight, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, table.matrix)

    def linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return F.linear(x, weight.matrix, weight.bias)

    def add_low_rank(self, y: Tensor, x: Tensor, update: LowRank, adapters: Tensor) -> None:
        inputs = x.shape[1]
        for adapter in set(adapters.tolist()) - {NO_ADAPTER}:
            rows = adapters == adapter
            for rank, start, first, width in update.table[adapter].tolist():
                values = update.values[adapter, start : start + rank * (inputs + width)]
                down = values[: rank * inputs].view(rank, inputs)
                up = values[rank * inputs :].view(rank, width)
                y[rows, first : first + width] += x[rows] @ down.T @ up

    def add_low_rank_lookup(
        self, y: Tensor, tokens: Tensor, vocab_size: int, update: LowRank, adapters: Tensor
    ) -> None:
        for row, adapter in enumerate(adapters.tolist()):
            if adapter != NO_ADAPTER:
                ((rank, start, _, width),) = update.table[adapter].tolist()
                values = update.values[adapter, start : start + rank * (vocab_size + width)]
                down = values[: rank * vocab_size].view(rank, vocab_size)
                y[row] += down[:, tokens[row]] @ values[rank * vocab_size :].view(rank, width)

    def replace_embeddings(
        self, y: Tensor, tokens: Tensor, tables: SavedTables, adapters: Tensor
    ) -> None:
        for adapter, matrix in tables.matrices.items():
            rows = adapters == adapter
            y[rows] = F.embedding(tokens[rows], matrix).to(y.dtype)

    def replace_logits(self, y: Tensor, x: Tensor, tables: SavedTables, adapters: Tensor) -> None:
        for adapter in tables.matrices.keys() & adapters.tolist():
            rows = adapters == adapter
            y[rows] = F.linear(x[rows], tables.matrices[adapter].to(x.dtype))

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        gain: Tensor,
        eps: float,
        centered: bool = False,
        bias: Tensor | None = None,
    ) -> Tensor:
        if update is not None:
            residual += update
        normed = _normed(residual, eps, centered) * gain
        return (normed if bias is None else normed + bias).to(residual.dtype)

    def norm_spans(self, x: Tensor, first: int, gains: Tensor, eps: float, centered: bool) -> None:
        spans = x[:, first : first + gains.numel()].unflatten(1, gains.shape)
        spans.copy_(_normed(spans, eps, centered) * gains)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, kv: Tensor, batch: ForwardBatch
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = kv.shape
        heads = qkv.float().unflatten(1, (-1, dim))
        cos, sin = rotary[batch.positions].unsqueeze(1).chunk(2, dim=-1)
        half = rotary.shape[1] // 2
        queries = heads.shape[1] - 2 * kv_heads
        turning, values = heads.split([queries + kv_heads, kv_heads], dim=1)
        first, second, rest = turning.split([half, half, dim - 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

        largest = torch.finfo(kv.dtype).max
        entries = torch.stack([rotated[:, queries:], values], dim=2)
        live = batch.slots != NO_SLOT
        slots = batch.slots[live].long()
        stored = entries[live].clamp(-largest, largest).to(kv.dtype)
        kv[slots // page_size, :, :, slots % page_size] = stored
        return rotated[:, :queries].flatten(1).to(qkv.dtype)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        is_chunked: bool = False,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        page_size, dim = kv.shape[-2:]
        output = torch.zeros_like(queries)
        row_starts, page_starts = batch.row_starts.tolist(), batch.page_starts.tolist()
        for index, length in enumerate(batch.kv_lengths.tolist()):
            if length == 0:
                continue
            rows = slice(row_starts[index], row_starts[index + 1])
            own = torch.arange(length - (rows.stop - rows.start), length, device=self.device)
            reach = window or length
            oldest = own // reach * reach if is_chunked else own + 1 - reach
            oldest = oldest.clamp(min=batch.first_key)
            seen = torch.arange(int(oldest[0]), length, device=self.device)
            pages = batch.pages[page_starts[index] + seen // page_size].long()
            keys, values = kv[pages, :, :, seen % page_size].float().permute(2, 1, 0, 3)
            heads = queries[rows].float().unflatten(1, (len(keys), -1, dim))
            scores = torch.einsum("rhgd,htd->hgrt", heads, keys) * scale
            if soft_cap is not None:
                scores = soft_cap * torch.tanh(scores / soft_cap)

            distance = own[:, None] - seen
            if slopes is not None:
                scores -= slopes.view(len(keys), -1, 1, 1) * distance
            newest = own if lookahead is None else own + lookahead[rows]
            is_hidden = (seen > newest[:, None]) | (seen < oldest[:, None])
            scores = scores.masked_fill(is_hidden, -torch.inf)
            if sinks is not None:
                sink = sinks.view(len(keys), -1, 1, 1).expand(-1, -1, len(own), 1)
                scores = torch.cat([scores, sink], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(seen)]
            output[rows] = torch.einsum("hgrt,htd->rhgd", weights, values).flatten(1)
        return output

    def gated_activation(self, gate_up: Tensor, kind: Activation = "silu") -> Tensor:
        gates, values = gate_up.chunk(2, dim=-1)
        return self.gate(gates, values, kind)

    def gate(self, gates: Tensor, values: Tensor, kind: Activation) -> Tensor:
        up = values.float()
        if kind == "clamped_swiglu":
            up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        return (_ACTIVATIONS[kind](gates.float()) * up).to(gates.dtype)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](x.float()).to(x.dtype)

    def add(self, x: Tensor, other: Tensor) -> None:
        x += other

    def rescale(
        self, x: Tensor, factor: float, soft_cap: float | None = None, limit: float | None = None
    ) -> None:
        scaled = x.float() * factor
        if soft_cap is not None:
            scaled = soft_cap * torch.tanh(scaled / soft_cap)
        x.copy_(scaled if limit is None else scaled.clamp(-limit, limit))

    def scale_by_position(self, x: Tensor, factors: Tensor, positions: Tensor) -> None:
        x.copy_(x.float() * factors[positions, None])

    def scale_columns(self, x: Tensor, factors: Tensor) -> None:
        x.copy_(x.float() * factors)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        logits = logits.float()
        greedy = batch.temperature == 0
        peak = logits.amax(dim=-1, keepdim=True)
        temperature = batch.temperature.masked_fill(greedy, 1)[:, None]
        weights = ((logits - peak) / temperature).exp().nan_to_num(0)

        kept = weights * (weights >= _least_kept(weights, batch.top_k, batch.top_p, batch.min_p))
        drawn = (kept / exponential_noise(batch.seed, batch.position, kept.shape[1])).argmax(dim=-1)
        tokens = torch.where(greedy, logits.argmax(dim=-1), drawn)

        log_totals = peak[:, 0] + (logits - peak).exp().sum(dim=-1).log()
        logprobs = logits.gather(1, tokens[:, None])[:, 0] - log_totals
        return Sampled(tokens.int(), logprobs, log_totals)

    def nucleus(self, logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
        scaled = (logits.float() - logits.amax(dim=-1, keepdim=True)) / temperature[:, None]
        weights, off = scaled.exp(), torch.zeros_like(top_p)
        least = _least_kept(weights, off.int(), top_p, off)
        return scaled.masked_fill((weights < least) & (top_p[:, None] < 1), -torch.inf)


def _normed(x: Tensor, eps: float, centered: bool) -> Tensor:
    norm = F.layer_norm if centered else F.rms_norm
    return norm(x.float(), x.shape[-1:], eps=eps)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The smallest weight that passes each row's filters, given that its largest is 1."""
    vocab = weights.shape[1]
    ranked = weights.sort(dim=-1, descending=True).values
    top_k = top_k.masked_fill(top_k == 0, vocab).clamp(max=vocab).long()
    by_count = ranked.gather(1, top_k[:, None] - 1)

    mass = (ranked * (ranked >= by_count)).double().cumsum(dim=-1)
    enough = (mass >= top_p[:, None] * mass[:, -1:]).byte().argmax(dim=-1, keepdim=True)
    by_mass = ranked.gather(1, enough)
    return torch.maximum(torch.maximum(by_count, by_mass), min_p[:, None])
