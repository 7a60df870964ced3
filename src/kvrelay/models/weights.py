"""One rank's share of a checkpoint: loading it, checking another, and overwriting it with that."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.kernels.interface import Kernels, Weight
from kvrelay.models.axes import AxisAngles
from kvrelay.models.collectives import Collectives
from kvrelay.models.cross_layer import CrossLayer
from kvrelay.models.layer import Layer
from kvrelay.models.layout import Axis, Projection
from kvrelay.models.loader import CheckingLoader, Loader, LowRanks, Refill
from kvrelay.models.matrices import Floats
from kvrelay.models.naming import EMBEDDING, HEAD, POSITIONS
from kvrelay.models.norm import Norm
from kvrelay.models.reader import Reader, TensorSource
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.tower import Tower

__all__ = ["DecoderWeights", "TensorSource", "check_weights", "load_weights", "overwrite_weights"]


@dataclass(frozen=True)
class DecoderWeights(Generic[Weight]):
    embedding: Weight
    layers: list[Layer | CrossLayer]
    final_norm: Norm
    head: Weight  # of a model that generates
    size: int  # in bytes
    score: tuple[tuple[Tensor, Tensor | None], ...] = ()  # the score head's layers, on the host
    is_tied: bool = False  # the checkpoint had no head apart from its embedding
    refills: tuple[Refill, ...] = ()
    positions: Weight | None = None  # learned ones
    axes: AxisAngles | None = None
    tower: Tower | None = None


def load_weights(
    source: TensorSource,
    spec: DecoderSpec,
    shard: Shard,
    kernels: Kernels[Weight],
    collectives: Collectives | None = None,
    low_ranks: LowRanks = lambda name: None,
) -> DecoderWeights[Weight]:
    reader = Reader(source, spec)
    loader = Loader(reader, spec, shard, kernels, collectives, low_ranks)
    return _load(loader, _head_is_tied(reader, spec))


def check_weights(
    source: TensorSource, spec: DecoderSpec, old: DecoderWeights[Weight], kernels: Kernels[Weight]
) -> None:
    """Read all that `overwrite_weights` would on any rank, and keep nothing."""
    reader = Reader(source, spec)
    if old.is_tied and not _head_is_tied(reader, spec):
        raise SetupError("Its lm_head differs from its embeddings, which the served model ties.")
    _load(CheckingLoader(reader, spec, Shard(), kernels), old.is_tied)


def overwrite_weights(
    weights: DecoderWeights[Any], source: TensorSource, spec: DecoderSpec
) -> None:
    """In place: captured steps stay valid, and no second copy is held. A failure leaves a mix."""
    reader = Reader(source, spec)
    try:
        for refill in weights.refills:
            refill(reader)
    finally:
        source.release()


def _load(loader: Loader, is_tied: bool) -> DecoderWeights[Any]:
    spec, shard = loader.spec, loader.shard
    hidden, vocab = Axis.whole(spec.hidden_size), spec.vocab_size
    score = _score_head(loader)
    head = embedding = loader.matrix(
        Projection(hidden, {EMBEDDING: Axis.whole(spec.embedding_rows)})
    )
    positions = None
    if spec.positions == "learned":
        table = Projection(hidden, {POSITIONS: Axis.whole(spec.position_rows)})
        positions = loader.matrix(table, Floats())
    layers = [
        CrossLayer(loader, index) if index in spec.cross_layers else Layer(loader, index)
        for index in range(spec.layers)
    ]
    axes = None
    if sections := spec.rotary.sections:
        axes = AxisAngles(loader.rotary(spec.rotary, spec.rotary.width(spec.head_dim)), sections)
    final_norm = Norm(loader, "norm")
    if spec.generates and not (is_tied and shard.ranks == 1):
        head = loader.matrix(Projection(hidden, {HEAD: Axis(vocab, shard.vocabulary(vocab))}))
    tower = _tower(loader)
    loader.reader.source.release()
    loader.reader.check_all_read()
    refills = tuple(loader.refills)
    return DecoderWeights(
        embedding,
        layers,
        final_norm,
        head,
        loader.size,
        score,
        is_tied,
        refills,
        positions,
        axes,
        tower,
    )


def _tower(loader: Loader) -> Tower | None:
    if (vision := loader.spec.vision) is None:
        return None
    if loader.shard.rank == 0:
        parts = Parts(loader)
        return parts.tower(vision.load(parts))
    for prefix in vision.prefixes:
        loader.reader.source.pass_over(prefix)
    return None


def _head_is_tied(reader: Reader, spec: DecoderSpec) -> bool:
    """A tied head may be stored again. As in transformers, one that differs is used."""
    if not (spec.generates and spec.tied_embeddings and reader.has_head):
        return spec.generates and spec.tied_embeddings
    shape = (spec.vocab_size, spec.hidden_size)
    return torch.equal(reader.matrix(HEAD, *shape), reader.matrix(EMBEDDING, *shape))


def _score_head(loader: Loader) -> tuple[tuple[Tensor, Tensor | None], ...]:
    def load(name: str, *shape: int) -> Tensor:
        return loader.floats(lambda reader: reader.source.read(name, *shape), on_host=True)

    score, hidden = loader.spec.score, loader.spec.hidden_size
    if score is None:
        return ()
    if not score.has_inner_layer:
        return ((load(f"{score.module}.weight", score.labels, hidden), None),)
    return tuple(
        (load(f"{name}.weight", outputs, hidden), load(f"{name}.bias", outputs))
        for name, outputs in ((f"{score.module}.0", hidden), (f"{score.module}.2", score.labels))
    )
