"""Switches a model to paged attention at start-up, and checks it against its eager attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.interface import AttentionShape, Kernels
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.models.transformers_backend.attention import (
    LEARNING_WINDOWS,
    SERVING,
    ForwardPass,
    use_paged_attention,
)

_TOKENS, _FIRST_CHUNK = 24, 15  # the prompt fits one page
_TOLERANCE_32, _TOLERANCE_16 = 1e-3, 0.05  # relative to a row's norm


@torch.inference_mode()
def switch_to_paged_attention(
    model: Any, spec: DecoderSpec, kernels: Kernels[Any]
) -> tuple[list[AttentionShape], type]:
    """Returns each layer's attention, and the class of the body's output.

    A prompt runs in two chunks, each batched with another request's row at the largest position.
    So its states differ if anything but attention carries state or mixes rows.
    """
    device, dtype = kernels.device, kernels.activation_dtype
    count = min(_TOKENS, spec.context_length)
    tokens = torch.randint(spec.vocab_size, (count,), generator=torch.Generator().manual_seed(0))
    embeds = model.get_input_embeddings()(tokens.to(device))
    expected = model.base_model(input_ids=tokens[None].to(device), use_cache=False)

    @functools.cache
    def kv_for(layer: int, shape: AttentionShape) -> Tensor:
        return torch.zeros(2, shape.kv_heads, 2, count, shape.dim, dtype=dtype, device=device)

    plain, states = ReferenceKernels(dtype, device), []
    windows: list[int | None] = [None] * spec.layers
    first, second = range(count)[:_FIRST_CHUNK], range(count)[_FIRST_CHUNK:] or range(count)
    for chunk, implementation in ((first, LEARNING_WINDOWS), (second, SERVING)):
        use_paged_attention(model, implementation)
        step = ForwardPass(
            plain, _batch(chunk, count, spec.context_length, device), kv_for, windows
        )
        rows = torch.cat([embeds[-1:], embeds[chunk.start : chunk.stop]])
        states.append(step.run(model.base_model, rows).last_hidden_state[0, 1:])
        windows = [shape.window for shape in step.shapes]

    if len(step.shapes) != spec.layers:
        raise SetupError(f"Only {len(step.shapes)} of its {spec.layers} layers attend.")
    if len({(shape.kv_heads, shape.dim) for shape in step.shapes}) > 1:
        raise SetupError("Its layers differ in their KV heads, and the pool needs them alike.")
    _compare(torch.cat(states)[-count:], expected.last_hidden_state[0])
    return step.shapes, type(expected)


def _batch(chunk: range, page_size: int, context_length: int, device: torch.device) -> ForwardBatch:
    """The other request has page 1, and the prompt page 0."""
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    return ForwardBatch(
        tokens=ints([0] * (1 + len(chunk))),
        positions=ints([context_length - 1, *chunk]),
        slots=ints([page_size, *chunk]),
        row_starts=ints([0, 1, 1 + len(chunk)]),
        kv_lengths=ints([1, chunk.stop]),
        page_starts=ints([0, 1, 2]),
        pages=ints([1, 0]),
        max_rows=len(chunk),
    )


def _compare(states: Tensor, expected: Tensor) -> None:
    errors = (states.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    tolerance = _TOLERANCE_32 if expected.dtype == torch.float32 else _TOLERANCE_16
    if not (worst := float(errors.max())) < tolerance:
        raise SetupError(
            f"On the pool its states differ from eager attention's by {worst:.1%}: it mixes tokens "
            "in some way besides causal attention."
        )
