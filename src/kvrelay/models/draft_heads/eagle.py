"""EAGLE and EAGLE-2, as their authors and the `speculators` library publish them.

`fc` joins a token's embedding to the target's final state, and the layer predicts the next one.
"""

from dataclasses import replace

from torch import Tensor

from kvrelay.config.weight_names import Naming
from kvrelay.layers.norm import Norm
from kvrelay.loader.weight_loader import WeightLoader
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint, check_same_size
from kvrelay.models.draft_heads.eagle_layer import find_layer, is_speculators, layer_spec
from kvrelay.models.draft_heads.one_layer import LAYER, OneLayerHead, load_fc
from kvrelay.models.draft_heads.tables import TargetTables


def find_eagle(checkpoint: HeadCheckpoint) -> Naming | None:
    if not (naming := find_layer(checkpoint, "post_attention_layernorm")):
        return None
    fc = "fusion_fc" if is_speculators(checkpoint.config) else "fc"
    stored = (f"{naming.body}{fc}.{kind}" for kind in ("weight", "qweight", "weight_packed"))
    if not any(checkpoint.has(name, if_dummy=True) for name in stored):
        return None
    renames = (*naming.renames, ("fc", fc))
    return replace(naming, renames=renames, final_norm="pre_lm_head_layernorm")


class EagleHead(OneLayerHead):
    def __init__(self, checkpoint: HeadCheckpoint, naming: Naming, tables: TargetTables) -> None:
        target = tables.target.spec
        spec = layer_spec(checkpoint, naming, target)
        check_same_size("hidden_size", spec.hidden_size, target.hidden_size)
        # Its output stands for the target's final state, so it becomes logits in the same way.
        spec = replace(spec, logit_scale=target.logit_scale, logit_soft_cap=target.logit_soft_cap)
        self._has_bias = checkpoint.has(naming.body + naming.renamed("fc.bias"))
        # Only `speculators` has this option, for three norms that EAGLE itself does without.
        self._has_final_norm = checkpoint.config.switch("layernorms")
        super().__init__(spec, checkpoint, tables)

    def _load_input(self, loader: WeightLoader) -> None:
        self._fc = load_fc(loader, 2 * loader.spec.hidden_size, self._has_bias)
        self._embedding_norm, self._input_norm = (
            Norm(loader, name) if self._has_final_norm else None
            for name in ("embedding_layernorm", f"{LAYER}.input_layernorm")
        )

    def _input(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self._embedding_norm:
            embedded = self._embedding_norm(embedded)
        x = self._kernels.linear(self._kernels.concat(embedded, hidden), self._fc)
        return self._input_norm(x) if self._input_norm else x, x
