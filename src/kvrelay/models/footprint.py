"""What a model needs in order to be served, worked out from its config files alone."""

from dataclasses import dataclass

from kvrelay.config.cache_layout import cache_layout
from kvrelay.config.layer_specs import (
    DenseMlpSpec,
    LatentAttentionSpec,
    MlpSpec,
    MoeSpec,
    SelfAttentionSpec,
)
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.pooling import check_has_output
from kvrelay.config.quantization import CheckpointFormat
from kvrelay.config.recurrent_specs import GatedDeltaNetSpec, RecurrentSpec, ShortConvSpec
from kvrelay.config.settings import EngineSettings
from kvrelay.distributed.sharding import tp_sizes

_FLOAT_BYTES = 2  # at the default --dtype and --kv-cache-dtype
_PAGE_SIZE = EngineSettings.page_size


@dataclass(frozen=True)
class Footprint:
    """Of all ranks together, and without a vision encoder."""

    decoder: str  # "native" or "transformers"
    quantization: str | None
    parameters: int  # of the matrices
    weight_bytes: int
    context_length: int
    cache_bytes_per_token: int  # in the layers that keep every token
    cache_bytes_per_sequence: int  # of `context_length` tokens, with its windows and its state
    tp_sizes: list[int]


def footprint_of(spec: DecoderSpec) -> Footprint:
    """Raises `SetupError` if a worker would refuse the model for its config."""
    check_has_output(spec)
    if spec.transformers_class:
        # Only these need torch, which takes seconds to import.
        from kvrelay.models.transformers_backend.dry_run import dry_run

        spec, in_floats = dry_run(spec)
        in_layers = 0
    else:
        in_floats = _table_parameters(spec)
        in_layers = sum(_attention_parameters(spec, layer) for layer in range(spec.layers))
        in_layers += sum(_mlp_parameters(each, spec) for each in spec.mlps if each)
        # A gate and an output in each layer, and a share of the projection for all of them.
        in_layers += 3 * spec.layers * spec.per_layer_input_size * spec.hidden_size
    stored = spec.quantization if isinstance(spec.quantization, CheckpointFormat) else None
    layer_bytes = in_layers * (stored.bits_per_weight / 8 if stored else _FLOAT_BYTES)
    layout = cache_layout(spec, _PAGE_SIZE, _FLOAT_BYTES, ranks=1)
    per_token = layout.page_bytes // _PAGE_SIZE
    tail = layout.groups.state_pages * layout.page_bytes
    for window in layout.groups.windows:
        tail += min(window.tokens, spec.context_length) * window.width * per_token
    return Footprint(
        decoder="transformers" if spec.transformers_class else "native",
        quantization=stored.name if stored else None,
        parameters=in_floats + in_layers,
        weight_bytes=in_floats * _FLOAT_BYTES + int(layer_bytes),
        context_length=spec.context_length,
        cache_bytes_per_token=per_token,
        cache_bytes_per_sequence=per_token * spec.context_length + tail,
        tp_sizes=[1] if spec.transformers_class else tp_sizes(spec),
    )


def _table_parameters(spec: DecoderSpec) -> int:
    """The embeddings and the head, which quantized checkpoints leave as floats."""
    head = spec.vocab_size if spec.generates and not spec.tied_embeddings else 0
    per_layer = spec.vocab_size * spec.layers * spec.per_layer_input_size
    return (spec.embedding_rows + spec.position_rows + head) * spec.hidden_size + per_layer


def _attention_parameters(spec: DecoderSpec, layer: int) -> int:
    hidden, heads = spec.hidden_size, spec.heads
    block, kv = spec.attentions[layer], spec.kv_shape(layer)
    if isinstance(block, SelfAttentionSpec):
        planes = 2 - block.values_from_keys if kv.source is None else 0
        return ((2 + block.gates_output) * heads + planes * kv.heads) * kv.dim * hidden
    if isinstance(block, RecurrentSpec):
        return _recurrent_parameters(block, hidden)
    if not isinstance(block, LatentAttentionSpec):
        return 2 * (heads + kv.heads) * kv.dim * hidden
    width = heads * (block.nope_dim + block.rope_dim)
    queries = block.query_rank * (hidden + width) if block.query_rank else hidden * width
    compression = hidden * (block.rank + block.rope_dim)
    expansion = block.rank * heads * (block.nope_dim + block.value_dim)
    if index := block.indexer:
        queries += (block.query_rank or 0) * index.heads * index.dim
        compression += hidden * (index.dim + index.heads)
    return queries + compression + expansion + heads * block.value_dim * hidden


def _recurrent_parameters(block: RecurrentSpec, hidden: int) -> int:
    widths = [part.number * part.dim for part in block.state.channels]
    gates = widths[-1] * (2 if isinstance(block, ShortConvSpec) else 1)
    steps = block.state.matrices * (2 if isinstance(block, GatedDeltaNetSpec) else 1)
    return (sum(widths) + gates + steps + widths[-1]) * hidden + sum(widths) * block.taps


def _mlp_parameters(block: MlpSpec, spec: DecoderSpec) -> int:
    match block:
        case DenseMlpSpec(size=size):
            return (2 + spec.gated) * (size or spec.mlp_size) * spec.hidden_size
        case MoeSpec(count=count, size=size, shared=shared, latent_size=latent):
            routed = (2 + spec.gated) * count * size * (latent or spec.hidden_size)
            routed += (count + block.gates_shared + 2 * (latent or 0)) * spec.hidden_size
            return routed + (_mlp_parameters(shared, spec) if shared else 0)
