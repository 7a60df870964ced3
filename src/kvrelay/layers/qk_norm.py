"""The norms that some families put on queries and keys, before they rotate."""

import torch
from torch import Tensor

from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.layers.norm import read_gain, row_sums
from kvrelay.loader.reader import WeightReader
from kvrelay.loader.weight_loader import WeightLoader


class QkNorm:
    """In place, on one rank's fused queries, keys and values."""

    def __init__(self, block: SelfAttentionSpec, loader: WeightLoader, layer: int) -> None:
        spec, shard, kv = loader.spec, loader.shard, loader.spec.kv_shape(layer)
        self._spec, self._dim = spec, kv.dim
        self._kernels = loader.kernels
        self._collectives = loader.collectives
        self._ranks = shard.ranks
        module = f"layers.{layer}.self_attn"
        queries = list(shard.part(spec.heads))
        keys = list(shard.kv_heads(kv.heads)) if block.kv_source is None else []
        self._widths = [len(queries) * kv.dim, len(keys) * kv.dim]

        def gains(reader: WeightReader) -> Tensor:
            parts = [self._read(f"{module}.q_norm", spec.heads, reader)[queries]]
            if keys:
                parts.append(self._read(f"{module}.k_norm", kv.heads, reader)[keys])
            if block.norms_values:
                parts.append(torch.ones(len(keys), kv.dim))
            return torch.cat(parts)

        self._gains = loader.floats(gains)

    def __call__(self, qkv: Tensor) -> None:
        spec, kernels = self._spec, self._kernels
        if spec.qk_norm != "whole":
            kernels.norm_spans(qkv, 0, self._gains, spec.norm_eps, spec.norm.centered)
        elif self._collectives:
            kernels.apply_in_place(self._across_ranks, qkv)
        else:
            gains = self._gains.view(1, -1).split_with_sizes(self._widths, dim=1)
            for first, gain in zip((0, self._widths[0]), gains, strict=True):
                kernels.norm_spans(qkv, first, gain, spec.norm_eps, spec.norm.centered)

    def _across_ranks(self, qkv: Tensor) -> None:
        """The mean of the ranks' mean squares is right also where ranks share a KV head."""
        assert self._collectives and not self._spec.norm.centered
        parts = qkv[:, : sum(self._widths)].split_with_sizes(self._widths, dim=1)
        squares = torch.stack([row_sums(part.float().square()) / part.shape[1] for part in parts])
        self._collectives.all_reduce(squares)
        scales = (squares / self._ranks + self._spec.norm_eps).sqrt()
        gains = self._gains.flatten().split_with_sizes(self._widths)
        for part, scale, gain in zip(parts, scales, gains, strict=True):
            part.copy_(part / scale * gain)

    def _read(self, module: str, heads: int, reader: WeightReader) -> Tensor:
        """`[head, dim]`."""
        spec, dim = self._spec, self._dim
        if spec.qk_norm == "weightless":
            return torch.ones(heads, dim)
        if spec.qk_norm == "shared":
            return read_gain(reader, spec, module, dim).expand(heads, dim)
        if spec.qk_norm == "listed":
            names = (f"{module}.norms.{head}" for head in range(heads))
            return torch.stack([read_gain(reader, spec, name, dim) for name in names])
        shape = (heads * dim,) if spec.qk_norm == "whole" else (heads, dim)
        return read_gain(reader, spec, module, *shape).view(heads, dim)
