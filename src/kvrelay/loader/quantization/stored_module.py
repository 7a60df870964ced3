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
    parts: int = 1  # equal runs of outputs, each of which may have a global scale of its own

    def full_name(self, tensor: str) -> str:
        return f"{self.name}.{tensor}"

    def __contains__(self, tensor: str) -> bool:
        return self.full_name(tensor) in self.source

    def type_of(self, tensor: str) -> str | None:
        return self.source.info(self.full_name(tensor)).dtype if tensor in self else None

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        return self.source.info(self.full_name(tensor)).shape

    def read(self, tensor: str, dtype: str | None, *shape: int) -> Tensor:
        """With no `dtype`, floats."""
        return self.source.read(self.full_name(tensor), *shape, stored_as=dtype)

    def e4m3(self, tensor: str, *shape: int) -> Tensor:
        values = self.read(tensor, "F8_E4M3", *shape)
        if (values.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise SetupError(f"The tensor {self.full_name(tensor)} holds NaN.")
        return values

    def scales(self, tensor: str, *shape: int) -> Tensor:
        scales = self.read(tensor, None, *shape).float()
        if not scales.isfinite().all():
            raise SetupError(f"The tensor {self.full_name(tensor)} holds NaN or infinity.")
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
                f"The tensor {self.full_name(tensor)} does not put the inputs in groups of "
                f"{size or self.inputs}{order}, as quantization_config says."
            )
        return groups


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of words or bytes, lowest bits first, as uint8."""
    fields = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=2).flatten(1)
    return fields[:, :count]


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)
