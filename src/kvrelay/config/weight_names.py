"""Where a family's checkpoints keep each module. The decoder asks for them by Llama's names."""

from dataclasses import dataclass
from typing import NamedTuple

EMBEDDING, POSITIONS, HEAD = "embed_tokens", "embed_positions", "lm_head"
# Modules of an attention block that checkpoints keep within others. A family's `Naming` says where.
OUTPUT_GATE, VALUES_FROM_KEYS = "output_gate_proj", "v_from_k_proj"


class Fusion(NamedTuple):
    """Sibling modules that are stored as one. Its rows are `groups` runs, and each run holds an
    equal share of every part, in order."""

    name: str
    parts: tuple[tuple[str, int], ...]  # each module, and its outputs
    groups: int = 1


class Interleaving(NamedTuple):
    """Modules whose rotary pairs are neighbours (GPT-J style), in the first `width` of every
    `period` outputs.

    The kernels pair i with i + width / 2 (NeoX style), so the loader reorders the outputs. Doing so
    to queries and keys alike leaves their products unchanged.
    """

    modules: tuple[str, ...]
    period: int
    width: int


@dataclass(frozen=True)
class Naming:
    body: str = "model."  # the prefix of all but the heads; a checkpoint with no head may omit it
    head: str = HEAD
    final_norm: str = "norm"
    renames: tuple[tuple[str, str], ...] = ()  # of whole dotted parts, in order, after `fusions`
    fusions: tuple[Fusion, ...] = ()
    interleavings: tuple[Interleaving, ...] = ()
    transposes_layers: bool = False  # as GPT-2's Conv1D does
    unused: tuple[str, ...] = ()  # regular expressions for tensors to ignore
    other_bodies: tuple[str, ...] = ()  # as other releases of transformers save the same model
    other_heads: tuple[str, ...] = ()

    def renamed(self, module: str) -> str:
        dotted = f".{module}."
        for ours, theirs in self.renames:
            dotted = dotted.replace(f".{ours}.", f".{theirs}.")
        return dotted[1:-1]


class FusedExperts(NamedTuple):
    """One tensor that holds a matrix of every expert."""

    name: str  # within the block
    part: int = 0  # which of the matrices that follow each other within an expert
    parts: int = 1
    is_flat: bool = False  # `[expert * rows, columns]` instead of three axes
    is_transposed: bool = False
    is_interleaved: bool = False  # the parts' outputs alternate, instead of following each other


@dataclass(frozen=True)
class ExpertLayout:
    """Where a checkpoint keeps a layer's router and experts."""

    block: str = "mlp"  # empty if they are directly in the layer
    router: str = "gate"
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of `experts.N`
    # The same three matrices, for checkpoints that fuse all the experts into one tensor.
    fused: tuple[FusedExperts, FusedExperts, FusedExperts] = (
        FusedExperts("experts.gate_up_proj", 0, 2),
        FusedExperts("experts.gate_up_proj", 1, 2),
        FusedExperts("experts.down_proj"),
    )
    is_transposed: bool = False  # the fused tensors are `[expert, inputs, outputs of all parts]`
    may_be_transposed: bool = False  # they are, if their shapes say so
    choice_bias: str = "e_score_correction_bias"  # the tensor's name


class EncoderNames(NamedTuple):
    """The prefixes under which checkpoints keep each part of a vision encoder, with their dots."""

    backbone: tuple[str, ...]
    projector: tuple[str, ...] = ()
    resampler: tuple[str, ...] = ()
    newline: tuple[str, ...] = ()  # a parameter outside any module, so these have no dot

    @property
    def prefixes(self) -> tuple[str, ...]:
        newline = (f"{name}." for name in self.newline)
        return (*self.backbone, *self.projector, *self.resampler, *newline)
