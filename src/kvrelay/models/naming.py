"""Where a family's checkpoints keep each module. The decoder asks for them by Llama's names."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

EMBEDDING, POSITIONS, HEAD = "embed_tokens", "embed_positions", "lm_head"


class Fusion(NamedTuple):
    """Sibling modules that are stored as one. Its rows are `groups` runs, each with an equal share
    of every part in turn."""

    name: str
    parts: tuple[tuple[str, int], ...]  # each module, and its outputs
    groups: int = 1


class Interleaving(NamedTuple):
    """In each `period` outputs of these modules, `width` from `first` on rotate as neighbours.

    The kernels pair i with i + width / 2. Reordering queries and keys alike keeps their products.
    """

    modules: tuple[str, ...]
    period: int
    width: int
    first: int = 0

    def order(self, outputs: int) -> Tensor:
        rows = torch.arange(outputs).view(-1, self.period)
        rotated = rows[:, self.first : self.first + self.width]
        rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))
        return rows.flatten()


class Stored(NamedTuple):
    module: str
    outputs: int  # of the stored module, which may hold others too
    rows: Tensor | None  # which of those were asked for, in order; None is all, as they are
    is_transposed: bool  # `[inputs, outputs]`

    def pick(self, values: Tensor) -> Tensor:
        """From anything with an entry for each stored output."""
        return values if self.rows is None else values[self.rows]


@dataclass(frozen=True)
class Naming:
    body: str = "model."  # before all but the heads; a checkpoint with no head may leave it out
    head: str = HEAD
    renames: tuple[tuple[str, str], ...] = ()  # of whole dotted parts, in order, after `fusions`
    fusions: tuple[Fusion, ...] = ()
    interleavings: tuple[Interleaving, ...] = ()
    transposes_layers: bool = False  # as GPT-2's Conv1D does
    unused: tuple[str, ...] = ()  # regular expressions for tensors that play no part
    other_bodies: tuple[str, ...] = ()  # as other releases of transformers save the same model
    other_heads: tuple[str, ...] = ()

    def renamed(self, module: str) -> str:
        dotted = f".{module}."
        for ours, theirs in self.renames:
            dotted = dotted.replace(f".{ours}.", f".{theirs}.")
        return dotted[1:-1]

    def stored(self, module: str, outputs: int) -> Stored:
        """Its name comes without `body`."""
        parent, _, leaf = module.rpartition(".")
        rows, total = None, outputs
        for fusion in self.fusions:
            if leaf in (sizes := dict(fusion.parts)):
                module, total = f"{parent}.{fusion.name}", sum(sizes.values())
                runs = torch.arange(total).view(fusion.groups, -1)
                parts = runs.split([size // fusion.groups for size in sizes.values()], dim=1)
                rows = parts[list(sizes).index(leaf)].flatten()
        for interleaving in self.interleavings:
            if leaf in interleaving.modules:
                order = interleaving.order(outputs)
                rows = order if rows is None else rows[order]
        is_transposed = self.transposes_layers and module.startswith("layers.")
        return Stored(self.renamed(module), total, rows, is_transposed)
