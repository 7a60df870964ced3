"""Reads one rank's part of what recurrent blocks have besides their projections."""

import torch
from torch import Tensor

from kvrelay.config.recurrent_specs import Heads
from kvrelay.distributed.sharding import Shard
from kvrelay.kernels.recurrent import Convolution
from kvrelay.loader.projection import Axis
from kvrelay.loader.reader import WeightReader
from kvrelay.loader.weight_loader import WeightLoader


def axis_of(heads: Heads, shard: Shard) -> Axis:
    return Axis.of_heads(heads.number, shard.kv_heads(heads.number), heads.dim)


def load_convolution(
    loader: WeightLoader,
    module: str,
    parts: list[Axis],
    taps: int,
    has_bias: bool,
    is_reversed: bool = False,
) -> Convolution:
    """`parts` are its channels as the kernels order them. A checkpoint may reverse that order."""
    stored = parts[::-1] if is_reversed else parts
    sizes = [part.total for part in stored]

    def own(values: Tensor) -> Tensor:
        pieces = [x[part.cut] for x, part in zip(values.split(sizes), stored, strict=True)]
        return torch.cat(pieces[::-1] if is_reversed else pieces)

    def read_weights(reader: WeightReader) -> Tensor:
        name = f"{reader.locate(module, sum(sizes)).module}.weight"
        return own(reader.source.read(name, sum(sizes), 1, taps)[:, 0]).T

    def read_bias(reader: WeightReader) -> Tensor:
        return own(reader.vector(module, "bias", sum(sizes)))

    return Convolution(loader.floats(read_weights), loader.floats(read_bias) if has_bias else None)


def load_per_head(loader: WeightLoader, module: str, name: str, heads: int) -> Tensor:
    """`A_log` is stored as a logarithm, and is given as the rate itself."""
    own = axis_of(Heads(heads, 1), loader.shard).cut

    def read(reader: WeightReader) -> Tensor:
        values = reader.vector(module, name, heads)[own].float()
        return values.exp() if name == "A_log" else values

    return loader.floats(read)
