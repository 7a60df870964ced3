"""Gemma 4's per-layer embeddings (PLE): each layer has a small input of its own for every token.

Every rank holds all of this, so none of it needs an all-reduce.
"""

from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.layers.linear import Linear
from kvrelay.layers.norm import Norm, read_gain
from kvrelay.loader.projection import Axis, Projection
from kvrelay.loader.weight_loader import WeightLoader


def per_layer_projections(spec: DecoderSpec) -> list[Projection]:
    """The one that serves all layers, and then each layer's gate and output."""
    if not spec.per_layer_input_size:
        return []
    hidden, own = Axis.whole(spec.hidden_size), Axis.whole(spec.per_layer_input_size)
    every = Axis.whole(spec.layers * own.total)
    projections = [Projection(hidden, {"per_layer_model_projection": every})]
    for layer in range(spec.layers):
        projections.append(Projection(hidden, {f"layers.{layer}.per_layer_input_gate": own}))
        projections.append(Projection(own, {f"layers.{layer}.per_layer_projection": hidden}))
    return projections


class PerLayerInputs:
    def __init__(self, loader: WeightLoader) -> None:
        spec, size = loader.spec, loader.spec.per_layer_input_size
        self._spec, self._kernels = spec, loader.kernels
        rows = {"embed_tokens_per_layer": Axis.whole(spec.vocab_size)}
        self._table = loader.matrix(Projection(Axis.whole(spec.layers * size), rows))
        self._projection, *linears = (Linear(loader, p) for p in per_layer_projections(spec))
        self._gates, self._outputs = linears[::2], linears[1::2]
        self._gains = loader.floats(
            lambda at: read_gain(at, spec, "per_layer_projection_norm", size).repeat(spec.layers, 1)
        )
        self._norms = [
            Norm(loader, f"layers.{layer}.post_per_layer_input_norm")
            for layer in range(spec.layers)
        ]

    def embed(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """The inputs of all layers, side by side. `x` is the tokens' main embeddings."""
        spec, kernels = self._spec, self._kernels
        inputs = self._projection(x, batch)
        kernels.rescale(inputs, spec.hidden_size**-0.5)
        kernels.norm_spans(inputs, 0, self._gains, spec.norm_eps, False)
        tokens = batch.tokens
        if batch.embeds:
            tokens = tokens.index_fill(0, batch.embeds.rows.long(), spec.per_layer_media_token)
        looked_up = kernels.embed(self._table, tokens)
        kernels.rescale(looked_up, spec.per_layer_input_size**0.5)
        kernels.add(inputs, looked_up)
        kernels.rescale(inputs, 0.5**0.5)
        return inputs

    def update(self, layer: int, residual: Tensor, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        """What a layer's input adds to the residual, after its MLP."""
        own = inputs.narrow(1, layer * self._gains.shape[1], self._gains.shape[1])
        x = self._kernels.gate(self._gates[layer](residual, batch), own, self._spec.activation)
        return self._norms[layer](self._outputs[layer](x, batch))
