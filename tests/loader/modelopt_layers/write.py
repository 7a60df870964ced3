"""Writes model.safetensors: layers that NVIDIA's Model Optimizer exported, and their values.

pip install nvidia-modelopt==0.49.0  # in a spare venv
python tests/loader/modelopt_layers/write.py
"""

from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import save_file

KEPT_ROWS = slice(None, None, 8)  # of the values, to keep the file small


def exported(config, kind, block_sizes=None, outputs=32, inputs=64):
    model = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False))
    model.requires_grad_(False)[0].weight.mul_(torch.linspace(0.1, 9, inputs))
    mtq.quantize(model, config, lambda model: model(torch.randn(4, inputs)))
    _export_quantized_weight(model[0], torch.float32)
    tensors = {name: x for name, x in model[0].state_dict().items() if "quantizer" not in name}
    scale = tensors["weight_scale"]
    if kind is FP8QTensor:  # the export leaves out axes of length 1
        scale = scale.reshape(1, -1) if block_sizes else scale.reshape(-1, 1)
    values = kind(torch.Size([outputs, inputs]), torch.float32, tensors["weight"]).dequantize(
        scale=scale,
        double_scale=tensors.get("weight_scale_2"),
        block_sizes=block_sizes,
    )
    return tensors | {"values": values[KEPT_ROWS]}


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = {
        "NVFP4": exported(mtq.NVFP4_DEFAULT_CFG, NVFP4QTensor, {-1: 16}),
        "W4A16_NVFP4": exported(mtq.W4A16_NVFP4_CFG, NVFP4QTensor, {-1: 16}),
        "W4A8_MXFP4_FP8": exported(mtq.W4A8_MXFP4_FP8_CFG, MXFP4QTensor, {-1: 32}),
        "FP8": exported(mtq.FP8_DEFAULT_CFG, FP8QTensor),
        "FP8_PER_CHANNEL_PER_TOKEN": exported(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, FP8QTensor),
        "FP8_PB_WO": exported(
            mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, FP8QTensor, {-1: 128, -2: 128}, 128, 256
        ),
    }
    tensors = {f"{n}.{k}": x.contiguous() for n, layer in layers.items() for k, x in layer.items()}
    save_file(tensors, Path(__file__).parent / "model.safetensors")
