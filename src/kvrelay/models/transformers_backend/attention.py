"""Transformers' attention interface, on the paged KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.interface import AttentionShape, Kernels

# Our two attention implementations. Only the second asks for masks, which costs a host sync.
SERVING, LEARNING_WINDOWS = "kvrelay", "kvrelay_windows"


@dataclass
class ForwardPass:
    """One step through a model, whose rows it takes for a single sequence.

    The model hands it down to each layer's attention, and their order tells the layers apart.
    """

    kernels: Kernels[Any]
    batch: ForwardBatch
    kv_for: Callable[[int, AttentionShape], Tensor]  # by layer; the shape has no page size
    windows: Sequence[int | None]  # by layer, unless its mask tells another
    shapes: list[AttentionShape] = field(default_factory=list)  # of the layers so far

    def run(self, body: Any, embeds: Tensor) -> Any:
        positions = self.batch.positions[None].long()
        return body(
            inputs_embeds=embeds[None], position_ids=positions, use_cache=False, kvrelay_pass=self
        )

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """From `[1, head, row, dim]` to `[1, row, head, dim]`."""
        layer, (_, heads, rows, dim) = len(self.shapes), query.shape
        if layer == len(self.windows) or key.shape != value.shape:
            raise SetupError("A layer attends twice, or its keys and values differ in size.")
        if options.get("s_aux") is not None:
            raise SetupError("It has attention sinks, which only native families may have.")
        window = self.windows[layer]
        if mask is not None:
            if mask.dim():
                raise SetupError("It makes its own attention masks.")
            window = int(mask) or None
        scoring = options.get("scaling") or dim**-0.5, window, options.get("softcap")
        self.shapes.append(shape := AttentionShape(heads, key.shape[1], dim, 0, *scoring))

        kernels, kv = self.kernels, self.kv_for(layer, shape)
        qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
        qkv = qkv.flatten(1).to(kernels.activation_dtype).contiguous()
        no_angles = qkv.new_empty(1, 0, dtype=torch.float32)  # the model has rotated them
        queries = kernels.rotate_and_store(qkv, no_angles, kv, self.batch)
        attended = kernels.attention(queries, kv, self.batch, *scoring)
        return attended.view(1, rows, heads, dim).to(query.dtype)


def use_paged_attention(model: Any, implementation: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(implementation, _attention)
    AttentionMaskInterface.register(LEARNING_WINDOWS, _window_as_mask)
    model.set_attn_implementation(implementation)


def _window_as_mask(local_size: int | None = None, **options: Any) -> Tensor:
    """A config may name a window that its class ignores. Eager attention obeys the mask."""
    return torch.tensor(local_size or 0)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if "kvrelay_pass" not in options:
        raise SetupError("Its class does not pass arguments down to its attention.")
    return options["kvrelay_pass"].attend(query, key, value, attention_mask, options), None
