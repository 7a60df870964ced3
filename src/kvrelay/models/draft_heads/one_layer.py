"""What the layouts share: one attention block, one MLP and an lm_head. They differ in the input."""

import copy
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.layers.blocks import build_attention, build_mlp
from kvrelay.layers.norm import Norm
from kvrelay.loader.projection import Axis, Projection
from kvrelay.loader.reader import TensorSource, WeightReader
from kvrelay.loader.weight_loader import Reload, WeightLoader
from kvrelay.models.decoder import FINAL_STATES
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint
from kvrelay.models.draft_heads.head import DraftHead
from kvrelay.models.draft_heads.tables import TargetTables, whole_loader

LAYER = "layers.0"


class OneLayerHead(DraftHead):
    target_layers: tuple[int, ...] = (FINAL_STATES,)
    token_ids: Tensor | None = None
    _has_final_norm = True
    _feeds_back_normed = True  # the next row continues from what the lm_head read
    _may_have_tables = True  # an embedding or an lm_head that is not the target's

    def __init__(self, spec: DecoderSpec, checkpoint: HeadCheckpoint, tables: TargetTables) -> None:
        self.spec, self.id = spec, checkpoint.id
        self._kernels, self._target_spec = tables.target.kernels, tables.target.spec
        loader = whole_loader(checkpoint.source, spec, self._kernels)
        self._load_input(loader)
        self._attention, self._mlp = build_attention(loader, 0), build_mlp(loader, 0)
        self._before_mlp = Norm(loader, f"{LAYER}.post_attention_layernorm")
        self._final_norm = Norm(loader, spec.naming.final_norm) if self._has_final_norm else None
        own = loader if self._may_have_tables else None
        self._embedding, self._lm_head = tables.embedding(own), tables.lm_head(own)
        for each in (loader, tables.loader):
            each.reader.source.release()
        loader.reader.check_all_read()
        self.size = loader.size + tables.loader.size
        self._own_reloads, self._table_reloads = loader.reloads, tables.loader.reloads

    @abstractmethod
    def _load_input(self, loader: WeightLoader) -> None:
        """The weights that `combine` and `_input` use."""

    @abstractmethod
    def _input(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads, and the residual."""

    def combine(self, features: Tensor) -> Tensor:
        return features

    def store(self, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> None:
        self._store(hidden, copy.copy(batch), kv)

    def draft(self, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> tuple[Tensor, Tensor]:
        kernels, spec = self._kernels, self.spec
        batch = copy.copy(batch)  # sparse attention leaves its selection in it
        stored, before = self._store(hidden, batch, kv)
        # The sum goes into attention's output, because `before` may be the caller's `hidden`.
        normed = residual = self._attention.attend(stored, kv, batch)
        update = self._mlp(self._before_mlp(residual, before), batch)
        if self._final_norm:
            normed = self._final_norm(residual, update)
        else:
            kernels.add(residual, update)
        logits = kernels.linear(normed, self._lm_head)
        if spec.logit_scale != 1 or spec.logit_soft_cap:
            kernels.rescale(logits, spec.logit_scale, spec.logit_soft_cap)
        return logits, normed if self._feeds_back_normed else residual

    def overwrite(self, source: TensorSource) -> None:
        reread(self._table_reloads, WeightReader(source, self._target_spec))

    def _store(self, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> tuple[Any, Tensor]:
        # Heads are trained on the table's own rows, without the target's `embedding_scale`.
        x, residual = self._input(self._kernels.embed(self._embedding, batch.tokens), hidden)
        return self._attention.store(x, kv, batch), residual


def load_fc(loader: WeightLoader, inputs: int, has_bias: bool = False) -> Any:
    """The matrix that narrows several states, side by side, to one."""
    outputs = {"fc": Axis.whole(loader.spec.hidden_size)}
    return loader.matrix(Projection(Axis.whole(inputs), outputs, has_bias))


def reread(reloads: Iterable[Reload], reader: WeightReader) -> None:
    try:
        for reload in reloads:
            reload(reader)
    finally:
        reader.source.release()
