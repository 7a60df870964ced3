"""EAGLE-3, as its authors, SpecForge and the `speculators` library publish it.

`fc` joins the states of several of the target's layers. Attention reads the result beside the
token's embedding, and the lm_head may cover only the commonest tokens.
"""

from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.weight_names import Naming
from kvrelay.errors import SetupError
from kvrelay.layers.norm import Norm, read_gain
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.reader import TensorSource, WeightReader
from kvrelay.loader.weight_loader import WeightLoader
from kvrelay.models.decoder import FINAL_STATES
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint, check_same_size
from kvrelay.models.draft_heads.eagle_layer import find_layer, is_speculators, layer_spec
from kvrelay.models.draft_heads.one_layer import LAYER, OneLayerHead, load_fc
from kvrelay.models.draft_heads.tables import TargetTables

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_FOR_TRAINING = r"^(t2d$|verifier_(norm|lm_head)\.)"
_OLDER_FC_NORMS = tuple(
    (f"fc_norm.{at}", f"aux_norm_{name}") for at, name in enumerate(("low", "mid", "high"))
)


def find_eagle3(checkpoint: HeadCheckpoint) -> Naming | None:
    if not (naming := find_layer(checkpoint, "hidden_norm")):
        return None
    older = _OLDER_FC_NORMS if checkpoint.has(f"{naming.body}aux_norm_low.weight") else ()
    return replace(naming, renames=(*naming.renames, *older), unused=(_FOR_TRAINING,))


class Eagle3Head(OneLayerHead):
    def __init__(self, checkpoint: HeadCheckpoint, naming: Naming, tables: TargetTables) -> None:
        config, target = checkpoint.config, tables.target.spec
        options = config.updated(config.within("eagle_config").values)
        self.target_layers = _target_layers(config, target.layers)
        self._has_fc = self.target_layers != (FINAL_STATES,)
        if not self._has_fc:
            naming = replace(naming, unused=(*naming.unused, r"\bfc\."))
        spec = layer_spec(checkpoint, naming, target)
        hidden, (attention,) = spec.hidden_size, spec.attentions
        self._feature_size = config.size("target_hidden_size", hidden) if self._has_fc else hidden
        check_same_size("hidden_size", self._feature_size, target.hidden_size)
        self._has_bias = checkpoint.has(f"{naming.body}fc.bias")
        self._norms_features = options.switch("norm_before_fc")
        self._norms_each_feature = config.switch("fc_norm") or config.switch("use_aux_norm")
        self._norms_residual = config.switch("norm_before_residual", is_speculators(config))
        self._feeds_back_normed = config.switch("norm_output")

        vocabulary = config.size("draft_vocab_size", target.vocab_size)
        if (ids := _token_ids(checkpoint.source, vocabulary, target.vocab_size)) is not None:
            self.token_ids = ids.to(tables.target.kernels.device)
        assert isinstance(attention, SelfAttentionSpec)
        attentions = (replace(attention, input_size=2 * hidden),)
        spec = replace(spec, vocab_size=vocabulary, attentions=attentions)
        super().__init__(spec, checkpoint, tables)

    def _load_input(self, loader: WeightLoader) -> None:
        count, size = len(self.target_layers), self._feature_size

        def gains(reader: WeightReader) -> Tensor:
            names = (f"fc_norm.{at}" for at in range(count))
            return torch.stack([read_gain(reader, loader.spec, name, size) for name in names])

        self._fc = load_fc(loader, count * size, self._has_bias) if self._has_fc else None
        self._before_fc = Norm(loader, "input_norm", count * size) if self._norms_features else None
        self._feature_gains = loader.floats(gains) if self._norms_each_feature else None
        self._embedding_norm = Norm(loader, f"{LAYER}.input_layernorm")
        self._hidden_norm = Norm(loader, f"{LAYER}.hidden_norm")

    def combine(self, features: Tensor) -> Tensor:
        kernels = self._kernels
        if self._fc is None:
            return features
        if self._before_fc:
            features = self._before_fc(features)
        if self._feature_gains is not None:
            features = kernels.concat(*features.chunk(2, dim=1))  # a copy, to norm in place
            kernels.norm_spans(features, 0, self._feature_gains, self.spec.norm_eps, False)
        return kernels.linear(features, self._fc)

    def _input(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(hidden)
        x = self._kernels.concat(self._embedding_norm(embedded), normed)
        return x, normed if self._norms_residual else hidden


def _target_layers(config: ConfigFields, layers: int) -> tuple[int, ...]:
    """`speculators` and vLLM name the layer that a state goes into. In `eagle_config`, SpecForge
    and SGLang name the one that it came out of."""
    nested = config.within("eagle_config")
    if not nested.switch("use_aux_hidden_state", True):
        return (FINAL_STATES,)
    stated, shift = config.of_type(_LAYER_IDS, []), 0
    if not stated and (stated := nested.of_type(_LAYER_IDS, [])):
        shift = 1
    ids = stated or [2, layers // 2, layers - 3]
    fits = all(type(each) is int and 0 <= each + shift <= layers for each in ids)
    if not fits or len(set(ids)) < len(ids):
        raise SetupError(
            f"Its {_LAYER_IDS} {ids!r:.100}{'' if stated else ', the default,'} are not distinct "
            f"layers among this model's {layers}: use a head that was trained for this model."
        )
    return tuple(sorted(each + shift for each in ids))  # training gathers them in this order


def _token_ids(source: TensorSource, count: int, vocabulary: int) -> Tensor | None:
    """`d2t` holds how far each of the target's ids is from the head's own."""
    if count > vocabulary:
        raise SetupError(f"Its draft_vocab_size {count} exceeds the vocabulary of {vocabulary}.")
    ids = own = torch.arange(count)
    if isinstance(source, Checkpoint) and (count < vocabulary or "d2t" in source):
        kind = "I32" if source.info("d2t").dtype == "I32" else "I64"
        ids = own + source.read("d2t", count, stored_as=kind)
    if ids.min() < 0 or ids.max() >= vocabulary or len(ids.unique()) < count:
        raise SetupError(f"Its d2t does not give distinct tokens of the {vocabulary} that exist.")
    return None if count == vocabulary and torch.equal(ids, own) else ids
