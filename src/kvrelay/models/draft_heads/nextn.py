"""NextN: the multi-token prediction (MTP) layer of DeepSeek-V3, GLM-4.5, Qwen3-Next and their kin.

It is one more layer of the target's own kind, and takes the target's embedding and lm_head. As in
SGLang, the first such layer drafts every token, and any others are left out.
"""

import logging
import re
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from kvrelay.config.layer_specs import LatentAttentionSpec, MoeSpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.layers.norm import Norm
from kvrelay.loader.dummy import DummyCheckpoint
from kvrelay.loader.reader import TensorSource, WeightReader
from kvrelay.loader.weight_loader import WeightLoader
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint, check_same_size
from kvrelay.models.draft_heads.one_layer import LAYER, OneLayerHead, load_fc, reread
from kvrelay.models.draft_heads.tables import TargetTables

log = logging.getLogger(__name__)


class _Modules(NamedTuple):
    """Where a layout keeps what surrounds its layer."""

    enorm: str
    hnorm: str
    fc: str
    final_norm: str


_QWEN = _Modules("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_DEEPSEEK = _Modules("enorm", "hnorm", "eh_proj", "shared_head.norm")  # within the layer


def find_nextn(source: TensorSource, target: DecoderSpec) -> Naming | None:
    places = {"qwen": _qwen_places, "deepseek": _deepseek_places}
    is_dummy = isinstance(source, DummyCheckpoint)
    for naming in places[target.mtp_layout](target) if target.mtp_layout else ():
        if is_dummy or f"{naming.body}{naming.renamed('enorm')}.weight" in source:
            return naming
    return None


def _qwen_places(target: DecoderSpec) -> list[Naming]:
    others = (r"^(?!mtp\.)", r"^mtp\.layers\.[1-9]")
    return [_naming(target, "mtp.", LAYER, _QWEN, others)]


def _deepseek_places(target: DecoderSpec) -> list[Naming]:
    """After the target's last layer, or first in a folder that was exported for SGLang."""
    places = []
    for layer in (f"layers.{target.layers}", LAYER):
        modules = _Modules(*(f"{layer}.{name}" for name in _DEEPSEEK))
        for body in (target.naming.body, *target.naming.other_bodies):
            others = rf"^(?!{re.escape(body + layer)}\.)", r"\.(embed_tokens|shared_head\.head)\."
            places.append(_naming(target, body, layer, modules, others))
    return places


def _naming(
    target: DecoderSpec, body: str, layer: str, modules: _Modules, unused: tuple[str, ...]
) -> Naming:
    renames = ((LAYER, layer), *modules._asdict().items(), *target.naming.renames)
    return replace(
        target.naming,
        body=body,
        other_bodies=(),
        final_norm="final_norm",
        renames=renames,
        unused=unused,
    )


class NextnHead(OneLayerHead):
    _may_have_tables = False  # DeepSeek and GLM repeat the target's

    def __init__(self, checkpoint: HeadCheckpoint, naming: Naming, tables: TargetTables) -> None:
        target, config = tables.target.spec, checkpoint.config
        config = config.updated(config.within("text_config").values)
        for name, size in ("hidden_size", target.hidden_size), ("vocab_size", target.vocab_size):
            check_same_size(name, config.size(name, size), size)
        kinds = SelfAttentionSpec | LatentAttentionSpec  # never a recurrent block
        spec = replace(
            target,
            attentions=(next(each for each in target.attentions if isinstance(each, kinds)),),
            mlps=(next((x for x in target.mlps if isinstance(x, MoeSpec)), target.mlps[-1]),),
            vision=None,
            naming=naming,
            quantization=checkpoint.quantization,
        )
        self._follows_updates = checkpoint.is_the_targets
        super().__init__(spec, checkpoint, tables)

    def overwrite(self, source: TensorSource) -> None:
        super().overwrite(source)
        if not self._follows_updates:
            return
        if naming := find_nextn(source, self._target_spec):
            reread(self._own_reloads, WeightReader(source, replace(self.spec, naming=naming)))
        else:  # trainers often drop it
            log.warning(
                "The new weights have no MTP layer, so the old one goes on drafting. Answers do "
                "not change, but fewer drafts may be accepted."
            )

    def _load_input(self, loader: WeightLoader) -> None:
        self._embedding_norm, self._hidden_norm = Norm(loader, "enorm"), Norm(loader, "hnorm")
        self._fc = load_fc(loader, 2 * loader.spec.hidden_size)
        self._input_norm = Norm(loader, f"{LAYER}.input_layernorm")

    def _input(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        both = self._kernels.concat(self._embedding_norm(embedded), self._hidden_norm(hidden))
        x = self._kernels.linear(both, self._fc)
        return self._input_norm(x), x
