"""A transformers model in the place of the native decoder."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.settings import EngineSettings
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.interface import AttentionShape
from kvrelay.loader.reader import TensorSource
from kvrelay.models.decoder import Decoder
from kvrelay.models.transformers_backend.attention import ForwardPass
from kvrelay.models.transformers_backend.loading import load_model
from kvrelay.models.transformers_backend.rope import RopeSelector
from kvrelay.models.transformers_backend.self_check import switch_to_paged_attention
from kvrelay.models.transformers_backend.spec import explaining_failures


def check_transformers_flags(spec: DecoderSpec, settings: EngineSettings) -> None:
    asked = {
        "--tp-size": settings.tp_size > 1,
        "--deterministic": settings.deterministic,
        "--quantization": settings.quantization,
        "a quantized checkpoint": spec.quantization,
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise SetupError(
                f"{spec.transformers_class} runs through transformers, which rules out {name}."
            )


class _Weights(NamedTuple):
    size: int


class _GivenStates(torch.nn.Module):
    """Stands in for a model's body, so that the rest of its `forward` makes the logits."""

    def __init__(self, output_class: type) -> None:
        super().__init__()
        self._output_class = output_class

    def forward(self, *ids: None, inputs_embeds: Tensor, **options: Any) -> Any:
        return self._output_class(last_hidden_state=inputs_embeds)

    decoder = forward  # as OPT calls it


class TransformersDecoder(Decoder[Any]):
    """Torch's sums depend on the rest of the step, so its answers agree only within rounding."""

    is_replayable = False
    weights: Any

    def load(self, source: TensorSource) -> None:
        spec, kernels = self.spec, self.kernels
        with explaining_failures(spec.transformers_class):
            self._model = model = self._read(source).to(kernels.device)
            self._rope = RopeSelector(model, spec.long_rope_threshold, kernels.device)
            self._shapes, output_class = switch_to_paged_attention(model, spec, kernels)
            self._head = copy.copy(model)
            self._head._modules = model._modules | {
                model.base_model_prefix: _GivenStates(output_class)
            }
            self.logits(model.get_input_embeddings().weight.new_zeros(1, spec.hidden_size))
        first, self._windows = self._shapes[0], [shape.window for shape in self._shapes]
        attentions = tuple(SelfAttentionSpec(window) for window in self._windows)
        self.spec = replace(
            spec, kv_heads=first.kv_heads, head_dim=first.dim, attentions=attentions
        )
        self.weights = _Weights(sum(each.nbytes for each in model.parameters()))

    def check(self, source: TensorSource) -> None:
        """In float32: loading makes its dtype torch's default, which running steps would see."""
        load_model(source, self.spec, torch.float32)

    def overwrite(self, source: TensorSource) -> None:
        self._model.load_state_dict(self._read(source).state_dict())

    def attention_shapes(self, page_size: int, layers: Iterable[int]) -> list[AttentionShape]:
        return [replace(shape, page_size=page_size) for shape in dict.fromkeys(self._shapes)]

    def hidden_states(
        self,
        batch: ForwardBatch,
        kv_layers: Sequence[Tensor],
        rows: Tensor | None,
        on_layer: Callable[[], None],
    ) -> Tensor | None:
        def kv_for(layer: int, shape: AttentionShape) -> Tensor:
            on_layer()
            return kv_layers[layer]

        embeds = self._model.get_input_embeddings()(batch.tokens)
        if batch.embeds:
            embeds[batch.embeds.rows] = batch.embeds.values.to(embeds.dtype)
        step = ForwardPass(self.kernels, self._rope.select(batch), kv_for, self._windows)
        states: Tensor = step.run(self._model.base_model, embeds).last_hidden_state[0]
        return states if rows is None else states[rows] if len(rows) else None

    def logits(self, states: Tensor, adapters: Tensor | None = None) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=states[None]).logits[0]
        return logits.to(self.kernels.activation_dtype).contiguous()

    def _read(self, source: TensorSource) -> Any:
        return load_model(source, self.spec, self.kernels.activation_dtype)
