"""Each instruction set decodes E2M1 in its own way. Arm's runs in an emulator."""

import subprocess
from pathlib import Path

import pytest
import torch

from kvrelay.kernels.cpu.build import FLAGS, SOURCES
from tests.kernels.cpu.test_int8_instruction_sets import tools_for
from tests.kernels.quantized_matrices import KINDS, random_quantized

ROWS, INPUTS, OUTPUTS = 3, 96, 64  # as in fp4_main.c


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("target", ["haswell", "skylake-avx512", "armv8-a"])
def test_the_product_of_its_values(tmp_path, target, kind):
    compiler, runner = tools_for(target)
    flags = [*(flag for flag in FLAGS if flag != "-shared"), f"-march={target}", f"-I{SOURCES}"]
    flags += [f"-DFORMAT={kind.upper()}", f"-DGROUP_SIZE={KINDS[kind][1]}"]
    program = tmp_path / "product"
    subprocess.check_call([*compiler, *flags, Path(__file__).parent / "fp4_main.c", "-o", program])

    torch.manual_seed(0)
    x, (matrix, values) = torch.randn(ROWS, INPUTS), random_quantized(kind, OUTPUTS, INPUTS)
    parts = (x, matrix.groups, matrix.words(), matrix.held_scales, matrix.global_scales)
    given = b"".join(part.numpy().tobytes() for part in parts if part is not None)
    output = subprocess.check_output([*runner, program], input=given)
    y = torch.frombuffer(bytearray(output), dtype=torch.float32).view(ROWS, OUTPUTS)
    torch.testing.assert_close(y, x @ values.T, atol=2e-5, rtol=0)
