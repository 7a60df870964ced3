"""E2M1 weights, two to a byte with the even input's in the low bits: NVFP4 and MXFP4."""

import torch
from torch import Tensor

from kvrelay.config.quantization import MXFP4_GROUP, NVFP4_GROUP, Mxfp4Spec
from kvrelay.errors import SetupError
from kvrelay.kernels.quantized import Format, QuantizedMatrix, even_groups
from kvrelay.loader.quantization.stored_module import StoredModule, unpack

_LARGEST_E8M0 = 252  # 2^125. Above it, a weight of 6 overflows float32; 255 is NaN.


def read_mxfp4_blocks(spec: Mxfp4Spec, module: StoredModule) -> QuantizedMatrix | None:
    """As gpt-oss has it: each group's bytes along an axis of their own."""
    if "blocks" not in module:
        return None
    count = module.group_count(MXFP4_GROUP)
    blocks = module.read("blocks", "U8", module.outputs, count, MXFP4_GROUP // 2)
    return read_mxfp4(module, blocks.flatten(1), "scales")


def read_pairs(module: StoredModule, tensor: str) -> Tensor:
    return module.read(tensor, "U8", module.outputs, -(-module.inputs // 2))


def read_mxfp4(module: StoredModule, pairs: Tensor, scales: str) -> QuantizedMatrix:
    exponents = module.read(scales, "U8", module.outputs, module.group_count(MXFP4_GROUP))
    if exponents.max() > _LARGEST_E8M0:
        raise SetupError(f"The tensor {module.full_name(scales)} holds NaN or too large a scale.")
    return QuantizedMatrix(
        Format.MXFP4,
        codes=unpack(pairs, 4, module.inputs),
        scales=exponents.view(torch.float8_e8m0fnu),
        groups=even_groups(module.inputs, MXFP4_GROUP),
    )


def read_nvfp4(
    module: StoredModule, pairs: Tensor, global_scale: str, divides: bool = False
) -> QuantizedMatrix:
    """Each output has a copy of the global scale, so that modules stack with no new rounding."""
    count = module.parts if module.shape_of(global_scale) == (module.parts,) else 1
    shape = module.shape_of(global_scale)
    factors = module.scales(global_scale, *(shape if set(shape) <= {1} else (count,))).flatten()
    if divides and not (factors := 1 / factors).isfinite().all():
        raise SetupError(f"The tensor {module.full_name(global_scale)} holds zero.")
    return QuantizedMatrix(
        Format.NVFP4,
        codes=unpack(pairs, 4, module.inputs),
        scales=module.e4m3("weight_scale", module.outputs, module.group_count(NVFP4_GROUP)),
        groups=even_groups(module.inputs, NVFP4_GROUP),
        global_scales=factors.repeat_interleave(module.outputs // count),
    )
