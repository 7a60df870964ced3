"""Matrices as the Triton products read them, quantized or not, one or a stack of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.kernels.quantized import Format, Matrix, QuantizedMatrix, check_same_format

SCATTERED = 8  # added to a `Format` when the inputs of one tile may be in different groups
_DEPTHS = (64, 32)
NVFP4_RUN = 16  # too few inputs for a tile, which therefore spans several of its groups


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    values: Tensor  # [expert, output, input], or the bytes of `QuantizedMatrix.words`
    bias: Tensor | None  # [expert * output]
    inputs: int
    kind: Format = Format.DENSE
    scales: Tensor | None = None  # [expert, group, output]
    zeros: Tensor | None = None  # like `scales`
    groups: Tensor | None = None  # [expert, input]: rows of `scales`, counted over all experts
    run: int = 0  # aligned runs of this many inputs are in one group; 0 if there are none
    global_scales: Tensor | None = None  # [expert, output]

    @classmethod
    def empty_like(
        cls,
        matrix: Matrix,
        dtype: torch.dtype,
        device: torch.device,
        has_bias: bool = False,
        count: int = 1,
    ) -> "DeviceMatrix":
        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(count, *shape, dtype=dtype, device=device)

        outputs, inputs = matrix.shape
        bias = empty(dtype, outputs).flatten() if has_bias else None
        if isinstance(matrix, Tensor):
            return cls(empty(dtype, outputs, inputs), bias, inputs)
        assert matrix.format != Format.ROTATED_INT8
        per_group = (matrix.scales.shape[1], outputs)
        return cls(
            empty(torch.uint8, outputs, 4 * matrix.word_count),
            bias,
            inputs,
            matrix.format,
            scales=empty(matrix.format.scale_dtype, *per_group),
            zeros=None if matrix.zeros is None else empty(torch.int16, *per_group),
            groups=empty(torch.int32, inputs),
            run=_longest_run(matrix),
            global_scales=None if matrix.global_scales is None else empty(torch.float32, outputs),
        )

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def format(self) -> int:
        return self.kind + (SCATTERED if self.kind != Format.DENSE and not self.run else 0)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """`values` stands in for what the format does not read."""
        tensors = (self.values, self.scales, self.zeros, self.groups, self.global_scales)
        return tuple(self.values if tensor is None else tensor for tensor in tensors)

    def write(self, matrix: Matrix, bias: Tensor | None, index: int = 0) -> None:
        """Converts on the host, or torch would make a second copy on the device."""
        check_same_format(self.kind, 0 if self.scales is None else self.scales.shape[1], matrix)
        if self.bias is not None and bias is not None:
            self.bias.view(-1, self.outputs)[index].copy_(bias)
        if isinstance(matrix, Tensor):
            self.values[index].copy_(matrix.to(self.values.dtype).contiguous())
            return
        self.values[index].copy_(matrix.words().view(torch.uint8))
        for stored, new in ((self.scales, matrix.held_scales), (self.zeros, matrix.zeros)):
            if stored is not None and new is not None:
                stored[index].copy_(new.T.contiguous())
        if self.groups is not None:
            self.groups[index].copy_(matrix.groups + index * matrix.scales.shape[1])
        if self.global_scales is not None and matrix.global_scales is not None:
            self.global_scales[index].copy_(matrix.global_scales)


def _longest_run(matrix: QuantizedMatrix) -> int:
    if matrix.shuffled:  # whatever this order is, an update may bring another
        return 0
    starts = matrix.groups.diff().nonzero() + 1
    depths = (NVFP4_RUN,) if matrix.format == Format.NVFP4 else _DEPTHS
    return next((depth for depth in depths if not (starts % depth).any()), 0)
