"""A checkpoint's scales for an FP8 KV cache, which then holds key / k_scale and value / v_scale.

Attention is linear in both, so the queries take k_scale back and the output takes v_scale. The
attention kernels never see a scale, and a captured step follows an update of them.
"""

import torch
from torch import Tensor

from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.model_spec import KvShape
from kvrelay.errors import SetupError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.reader import WeightReader
from kvrelay.loader.weight_loader import WeightLoader


class KvScales:
    def __init__(self, loader: WeightLoader, layer: int) -> None:
        spec, shard, kv = loader.spec, loader.shard, loader.spec.kv_shape(layer)
        own = list(shard.kv_heads(kv.heads))
        of_queries = [head * kv.heads // spec.heads for head in shard.part(spec.heads)]

        def before(reader: WeightReader) -> Tensor:
            keys, values = (_read(reader, kv, layer, plane) for plane in "kv")
            stored = [1 / keys[own], 1 / values[own]] if kv.source is None else []
            return torch.cat([keys[of_queries], *stored]).repeat_interleave(kv.dim)

        def after(reader: WeightReader) -> Tensor:
            return _read(reader, kv, layer, "v")[of_queries].repeat_interleave(kv.dim)

        self.of_qkv, self.of_output = loader.floats(before), loader.floats(after)  # by column


def has_kv_scales(loader: WeightLoader, layer: int) -> bool:
    """A layer without any spends nothing on them."""
    return (
        loader.kernels.kv_dtype.itemsize == 1
        and isinstance(loader.spec.attentions[layer], SelfAttentionSpec)
        and any(_find(loader.reader, loader.spec.kv_shape(layer), layer, x) for x in "kv")
    )


def _find(reader: WeightReader, kv: KvShape, layer: int, plane: str) -> str | None:
    """As llm-compressor names it, as ModelOpt does, or as the one scale of older checkpoints."""
    block = f"layers.{layer if kv.source is None else kv.source}.self_attn"
    places = (block, plane), (f"{block}.{plane}_proj", plane), (block, "kv")
    names = (f"{reader.locate(module, kv.heads * kv.dim).module}.{x}_scale" for module, x in places)
    return next((name for name in names if name in reader.source), None)


def _read(reader: WeightReader, kv: KvShape, layer: int, plane: str) -> Tensor:
    """One for each KV head."""
    if not (name := _find(reader, kv, layer, plane)):
        return torch.ones(kv.heads)
    source = reader.source
    assert isinstance(source, Checkpoint)
    scales = source.read(name, *source.info(name).shape).float().flatten()
    if len(scales) not in (1, kv.heads) or not ((scales > 0) & scales.isfinite()).all():
        raise SetupError(f"The tensor {name} must be one positive number, or one for each KV head.")
    return scales.expand(kv.heads)
