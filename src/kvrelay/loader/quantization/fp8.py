"""FP8 checkpoints: E4M3 weights, with a scale for the tensor, each output or each block."""

import math

from torch import Tensor

from kvrelay.config.quantization import WHOLE, Block, Fp8Spec
from kvrelay.kernels.quantized import Format, QuantizedMatrix, even_groups
from kvrelay.loader.quantization.stored_module import StoredModule


def read_fp8(spec: Fp8Spec, module: StoredModule) -> QuantizedMatrix | None:
    if module.type_of("weight") != "F8_E4M3":
        return None
    # Despite its name, weight_scale_inv multiplies the codes as well.
    name = "weight_scale_inv" if spec.block or "weight_scale_inv" in module else "weight_scale"
    outputs_in_block = WHOLE if math.prod(module.shape_of(name)) == 1 else 1
    return read_fp8_blocks(module, name, spec.block or (outputs_in_block, WHOLE))


def read_fp8_blocks(module: StoredModule, scales: str, block: Block) -> QuantizedMatrix:
    codes = module.e4m3("weight", module.outputs, module.inputs)
    groups = even_groups(module.inputs, block[1] or module.inputs)
    return QuantizedMatrix(Format.FP8, codes, block_scales(module, scales, block), groups)


def grid_of(module: StoredModule, block: Block) -> tuple[int, int]:
    return -(-module.outputs // (block[0] or module.outputs)), module.group_count(block[1])


def has_grid(module: StoredModule, tensor: str, block: Block) -> bool:
    """Writers leave out or add axes of length 1 as they please."""
    stored, grid = module.shape_of(tensor), grid_of(module, block)
    return [size for size in stored if size != 1] == [size for size in grid if size != 1]


def block_scales(module: StoredModule, tensor: str, block: Block) -> Tensor:
    """`[outputs, groups]`: each output has its own copy, so any of them can be cut out."""
    grid = grid_of(module, block)
    shape = module.shape_of(tensor) if has_grid(module, tensor, block) else grid
    rows = even_groups(module.outputs, block[0] or module.outputs)
    return module.scales(tensor, *shape).reshape(grid)[rows]
