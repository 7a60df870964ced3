"""A linear layer: the modules that it stacks, and one rank's part of them."""

from dataclasses import dataclass
from typing import NamedTuple


class Axis(NamedTuple):
    total: int
    local: range  # this rank's part

    @classmethod
    def whole(cls, total: int) -> "Axis":
        return cls(total, range(total))

    @classmethod
    def of_heads(cls, heads: int, local: range, dim: int) -> "Axis":
        return cls(heads * dim, range(local.start * dim, local.stop * dim))

    @property
    def cut(self) -> slice:
        return slice(self.local.start, self.local.stop)


@dataclass(frozen=True)
class Projection:
    """Modules with the same input, stacked to run as one. Where ranks split the input, their
    results are summed."""

    inputs: Axis
    outputs: dict[str, Axis]  # by module, named as in a Llama checkpoint with no head
    has_bias: bool = False

    @property
    def name(self) -> str:
        return next(iter(self.outputs))
