"""Writes model.safetensors: layers that the formats' own tools packed, and their values.

pip install auto-round==0.16.1 && pip install --no-deps autoawq==0.2.9  # in a spare venv
python tests/loader/quantized_layers/write.py
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 64, 32


def calibrated(bits):
    """A layer with asymmetric groups, its scales and its zero points."""
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    low, high = linear.weight.normal_(0.5).view(OUTPUTS, -1, GROUP).aminmax(dim=2)
    scales = (1.3 * (high - low) / (2**bits - 1)).half().float()
    return linear, scales, (-low / scales).round().clamp(min=0) + 1


def gptq(module, bits, shuffled=False):
    layer = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear(
        bits, GROUP, INPUTS, OUTPUTS, bias=False, g_idx=shuffled
    )
    layer.device = "cpu"
    layer.pack(*calibrated(bits), device="cpu")
    if shuffled:
        layer.g_idx = layer.g_idx[torch.randperm(INPUTS)]
    tensors = {name: each.clone() for name, each in layer.state_dict().items()}
    layer.scales = layer.scales.float()
    return tensors | {"values": layer(torch.eye(INPUTS)).T}


def awq():
    # Only the layer is wanted: the package's own imports need an older transformers.
    root = Path(importlib.util.find_spec("awq").origin).parent
    for name in ("awq", "awq.modules", "awq.modules.linear"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")[1:]))]
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = calibrated(4)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    return layer.state_dict() | {"values": values.T}


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = {
        "gptq4": gptq("qlinear_torch_zp", 4),
        "gptq8": gptq("qlinear_torch_zp", 8),
        "gptq4_shuffled": gptq("qlinear_torch_zp", 4, shuffled=True),
        "gptq4_v2": gptq("qlinear_torch", 4),
        "awq": awq(),
    }
    tensors = {f"{n}.{k}": x.contiguous() for n, layer in layers.items() for k, x in layer.items()}
    save_file(tensors, Path(__file__).parent / "model.safetensors")
