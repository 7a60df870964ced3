"""One module's tensors in a quantized checkpoint, and the bit unpacking that formats share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.kernels.quantized import even_groups
from kvrelay.loader.checkpoint import Checkpoint


@dataclass(frozen=True)
class StoredModule:
    source: Checkpoint
    name: str
    outputs: int
    inputs: int

    def __contains__(self, tensor: str) -> bool:
        return f"{self.name}.{tensor}" in self.source

    def type_of(self, tensor: str) -> str | None:
        return self.source.info(f"{self.name}.{tensor}").dtype if tensor in self else None

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        return self.source.info(f"{self.name}.{tensor}").shape

    def read(self, tensor: str, dtype: str, *shape: int) -> Tensor:
        return self.source.read(f"{self.name}.{tensor}", *shape, stored_as=dtype)

    def scales(self, tensor: str, *shape: int) -> Tensor:
        scales = self.source.read(f"{self.name}.{tensor}", *shape).float()
        if not scales.isfinite().all():
            raise SetupError(f"The tensor {self.name}.{tensor} holds NaN or infinity.")
        return scales

    def group_count(self, size: int) -> int:
        return -(-self.inputs // (size or self.inputs))

    def groups(self, tensor: str, size: int, shuffled: bool) -> Tensor:
        """Each input's group. Kernels index with these, so a stored order is checked."""
        even = even_groups(self.inputs, size or self.inputs)
        if tensor not in self and not shuffled:
            return even
        groups = self.read(tensor, "I32", self.inputs)
        if not torch.equal(groups.sort().values if shuffled else groups, even):
            order = "" if shuffled else ", in order"
            raise SetupError(
                f"The tensor {self.name}.{tensor} does not put the inputs in groups of "
                f"{size or self.inputs}{order}, as quantization_config says."
            )
        return groups


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, lowest bits first, as uint8."""
    fields = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=2).flatten(1)
    return fields[:, :count]


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)
