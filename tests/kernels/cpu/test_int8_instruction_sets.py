"""Every way of writing the integer dot product gives the same bits. Arm's run in an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from kvrelay.kernels.cpu.build import FLAGS, SOURCES
from kvrelay.loader.quantization.at_load import quantize
from tests.kernels.quantized_matrices import butterflies, int8_product

ROWS, INPUTS, OUTPUTS = 11, 192, 64  # as in int8_main.c
X86 = {"haswell": "avx2", "skylake-avx512": "avx512bw", "cascadelake": "avx512_vnni"}
ARM = ("armv8-a", "armv8.2-a+dotprod")


def tools_for(target):
    """The compiler, and what runs its programs."""
    if target in X86:
        if X86[target] not in Path("/proc/cpuinfo").read_text().split():
            pytest.skip(f"this CPU lacks {X86[target]}")
        return ["cc"], []
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("it needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    return ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64", "-cpu", "max"]


@pytest.mark.parametrize(
    "target", [*X86, *(pytest.param(target, marks=pytest.mark.slow) for target in ARM)]
)
def test_the_same_bits(tmp_path, target):
    compiler, runner = tools_for(target)
    flags = [*(flag for flag in FLAGS if flag != "-shared"), f"-march={target}", f"-I{SOURCES}"]
    program = tmp_path / "product"
    subprocess.check_call([*compiler, *flags, Path(__file__).parent / "int8_main.c", "-o", program])

    torch.manual_seed(0)
    x, matrix = torch.randn(ROWS, INPUTS), quantize(torch.randn(OUTPUTS, INPUTS), "int8", True)
    x[:2] = butterflies(torch.ones(2, INPUTS) * torch.tensor([[1], [-1]]))  # all round to ±127
    matrix.codes[0], matrix.codes[1] = 127, -127
    parts = (x, matrix.words(), matrix.scales.bfloat16().view(torch.int16))
    given = b"".join(part.numpy().tobytes() for part in parts)
    output = subprocess.check_output([*runner, program], input=given)
    y = torch.frombuffer(bytearray(output), dtype=torch.float32).view(ROWS, OUTPUTS)
    assert torch.equal(y, int8_product(x, matrix, torch.zeros(OUTPUTS)))
