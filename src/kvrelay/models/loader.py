"""What blocks load their weights through. It notes how, so that an update can do the same again.

Tensors go from the file to the device one at a time, so the host never holds the whole model.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvrelay.kernels.interface import Activation, Batch, Kernels, LowRank
from kvrelay.models.collectives import Collectives
from kvrelay.models.layout import Projection
from kvrelay.models.matrices import Floats, MatrixFormat
from kvrelay.models.reader import Reader
from kvrelay.models.rotary import rotary_table
from kvrelay.models.rotary_config import check_width
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec, RotarySpec

Values = TypeVar("Values")
Held = TypeVar("Held")
Refill = Callable[[Reader], None]
LowRanks = Callable[[str], LowRank | None]  # by `Projection.name`


@dataclass(frozen=True)
class Linear:
    kernels: Kernels[Any]
    weight: Any
    low_rank: Callable[[], LowRank | None]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.kernels.linear(x, self.weight)
        if batch.adapters is not None and (update := self.low_rank()):
            self.kernels.add_low_rank(y, x, update, batch.adapters)
        return y

    def gated(self, x: Tensor, batch: Batch, kind: Activation) -> Tensor:
        if batch.adapters is None:
            return self.kernels.gated_linear(x, self.weight, kind)
        return self.kernels.gated_activation(self(x, batch), kind)


class Loader:
    def __init__(
        self,
        reader: Reader,
        spec: DecoderSpec,
        shard: Shard,
        kernels: Kernels[Any],
        collectives: Collectives | None = None,
        low_ranks: LowRanks = lambda name: None,
    ) -> None:
        self.spec = spec
        self.shard = shard
        self.kernels = kernels
        self.collectives = collectives
        self.matrices: MatrixFormat = spec.quantization or Floats()
        self.size = 0  # of the matrices, in bytes
        self.refills: list[Refill] = []
        self.reader = reader
        self._low_ranks = low_ranks
        self._rotary_tables: dict[tuple[RotarySpec, int], Tensor] = {}

    def keep(
        self,
        read: Callable[[Reader], Values],
        place: Callable[[Values], Held],
        overwrite: Callable[[Held, Values], object],
    ) -> Held:
        """Load any weight. A block only stores the result: while checking, it is None."""
        held = place(read(self.reader))

        def refill(reader: Reader) -> None:
            overwrite(held, read(reader))

        self.refills.append(refill)
        return held

    def matrix(self, projection: Projection, matrices: MatrixFormat | None = None) -> Any:
        """A weight for the back end. `matrices` overrides the model's format."""
        form, kernels = matrices or self.matrices, self.kernels

        def place(matrix: Any) -> Any:
            self.size += form.size(kernels, matrix)
            return form.pack(kernels, matrix)

        overwrite = functools.partial(form.overwrite, kernels)
        return self.keep(lambda reader: form.read(reader, projection), place, overwrite)

    def linear(self, projection: Projection, matrices: MatrixFormat | None = None) -> Linear:
        low_rank = functools.partial(self._low_ranks, projection.name)
        return Linear(self.kernels, self.matrix(projection, matrices), low_rank)

    def floats(self, read: Callable[[Reader], Tensor], on_host: bool = False) -> Tensor:
        """A small tensor, as float32."""
        device = "cpu" if on_host else self.kernels.device
        held: Tensor = self.keep(
            read, lambda x: x.contiguous().to(device, torch.float32, copy=True), Tensor.copy_
        )
        return held

    def rotary(self, spec: RotarySpec, dim: int) -> Tensor:
        """One table for all the layers that ask alike."""
        if (spec, dim) not in self._rotary_tables:
            check_width(spec, dim, self.spec.head_dim)
            table = rotary_table(spec, dim, self.spec.context_length)
            self._rotary_tables[spec, dim] = table.to(self.kernels.device)
        return self._rotary_tables[spec, dim]


class CheckingLoader(Loader):
    """Reads everything and keeps nothing. It leaves the device alone, so steps can go on."""

    def keep(self, read: Callable[[Reader], Any], place: Any, overwrite: Any) -> Any:
        read(self.reader)

    def rotary(self, spec: RotarySpec, dim: int) -> Tensor:
        return torch.empty(0, dim)
