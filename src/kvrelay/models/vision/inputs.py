"""Checks on what a tower is given, which may be a caller's own tensors."""

from collections.abc import Mapping

from torch import Tensor

from kvrelay.errors import InvalidRequest


def shaped(
    tensors: Mapping[str, Tensor], name: str, *shape: int | None, floats: bool = True
) -> Tensor:
    """A None in `shape` is any size but 0."""
    if (tensor := tensors.get(name)) is None:
        raise InvalidRequest(f"The processed media lack the tensor {name}.")
    fits = len(shape) == tensor.dim() and tensor.numel() > 0
    if not (fits and all(size in (None, n) for size, n in zip(shape, tensor.shape, strict=True))):
        wanted = ", ".join(str(size or "any") for size in shape)
        raise InvalidRequest(
            f"The tensor {name} is {list(tensor.shape)!r:.80}, and this model takes [{wanted}]."
        )
    if tensor.is_floating_point() != floats:
        raise InvalidRequest(f"The tensor {name} must hold {'floats' if floats else 'integers'}.")
    return tensor
