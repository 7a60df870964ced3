"""Rewrites a tiny checkpoint in a published format, beside a float twin with the same values.

compressed-tensors and transformers do the writing where they can. GPTQ, AWQ and ModelOpt's formats
are packed here, and tests/loader/test_quantized_layers.py holds the reader to layers that their own
tools packed.
"""

import json
import re
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.kernels.quantized_matrices import e2m1

WEIGHTS = "model.safetensors"
UNQUANTIZED = r"embed|lm_head|wte|wpe|\.gate$|shared_expert_gate"


def save_quantized(source, folder, writer, skipped=UNQUANTIZED):
    """The folders of the quantized checkpoint and of its twin."""
    quantized, twin = (shutil.copytree(source, folder / name) for name in ("quantized", "twin"))
    floats = {name: each.clone() for name, each in load_file(source / WEIGHTS).items()}
    stored = dict(floats)
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and not re.search(skipped, module):
            del stored[name]
            own = writer.of(module) if isinstance(writer, MixedModelOpt) else writer
            tensors, floats[name] = own.write(weight)
            stored |= {f"{module}.{kind}": each for kind, each in tensors.items()}
    for tensors, place in ((stored, quantized), (floats, twin)):
        save_file({name: each.contiguous() for name, each in tensors.items()}, place / WEIGHTS)
    change_config(quantized, quantization_config=writer.config())
    return quantized, twin


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _round(weight, groups, bits, symmetric):
    """Codes, scales and zero points, and the values that they stand for."""
    top, scales, zeros = 2**bits - 1, [], []
    for group in range(int(groups.max()) + 1):
        low, high = weight[:, groups == group].aminmax(dim=1)
        low = -torch.maximum(-low, high) if symmetric else low.clamp(max=0)
        high = -low if symmetric else high.clamp(min=0)
        scales.append(((high - low) / top).half().float())
        zeros.append(torch.full_like(low, (top + 1) // 2) if symmetric else -low / scales[-1])
    scales, zeros = torch.stack(scales, 1), torch.stack(zeros, 1).round().clamp(0, top)
    if not symmetric:
        zeros[::5, 0] = 0  # which GPTQ's first format cannot hold without a borrow
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def _pack(fields, bits, order=None):
    count = 32 // bits
    fields = F.pad(fields.long(), (0, -fields.shape[1] % count)).unflatten(1, (-1, count))
    return sum(fields[..., at] << bits * i for i, at in enumerate(order or range(count))).int()


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    seed: int = 0  # of desc_act's order, which layers with the same input share

    def config(self):
        return {"quant_method": "gptq"} | {k: v for k, v in vars(self).items() if k != "seed"}

    def write(self, weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (self.group_size if self.group_size > 0 else inputs)
        if self.desc_act:
            generator = torch.Generator().manual_seed(self.seed)
            groups = groups[torch.randperm(inputs, generator=generator)]
        codes, scales, zeros, values = _round(weight, groups, self.bits, self.sym)
        zeros = _pack(zeros.T, self.bits)
        if self.checkpoint_format == "gptq":
            zeros -= _pack(torch.ones(1, 32 // self.bits), self.bits)
        tensors = {"qweight": _pack(codes, self.bits).T, "qzeros": zeros, "g_idx": groups.int()}
        return tensors | {"scales": scales.T.half()}, values


@dataclass(frozen=True)
class Awq:
    group_size: int = 32

    def config(self):
        return {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "GEMM"} | vars(
            self
        )

    def write(self, weight):
        groups, order = torch.arange(weight.shape[1]) // self.group_size, (0, 2, 4, 6, 1, 3, 5, 7)
        codes, scales, zeros, values = _round(weight, groups, 4, symmetric=False)
        tensors = {"qweight": _pack(codes.T, 4, order), "qzeros": _pack(zeros.T, 4, order)}
        return tensors | {"scales": scales.T.half()}, values


@dataclass(frozen=True)
class Fp8:
    """In blocks as DeepSeek's, or with one scale for weights and one for inputs as AutoFP8's."""

    block: tuple[int, int] | None = None

    def config(self):
        scheme = "dynamic" if self.block else "static"
        return {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": self.block}

    def write(self, weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        (outputs, inputs), block = weight.shape, self.block or tuple(weight.shape)
        padded = F.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0]))
        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config("dynamic", block))
        written = Fp8Quantize(quantizer).convert({"layer.weight": padded})
        codes, scales = (
            written["layer.weight"][:outputs, :inputs],
            written["layer.weight_scale_inv"],
        )
        values = codes.float() * torch.kron(scales, torch.ones(block))[:outputs, :inputs]
        if self.block:
            return {"weight": codes, "weight_scale_inv": scales}, values
        return {
            "weight": codes,
            "weight_scale": scales[0, 0],
            "input_scale": torch.ones(()),
        }, values


def round_to_fp4(weight, steps):
    """Pairs of the nearest codes, and their values."""
    codes = ((weight / steps)[..., None] - e2m1(torch.arange(16))).abs().argmin(dim=-1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), e2m1(codes) * steps


@dataclass(frozen=True)
class ModelOpt:
    algorithm: str = "NVFP4"

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": self.algorithm}

    def write(self, weight):
        if self.algorithm == "FP8":
            return Fp8().write(weight)
        size = 32 if self.algorithm == "MXFP4" else 16
        peaks = weight.unflatten(1, (-1, size)).abs().amax(dim=2) / 6
        if self.algorithm == "MXFP4":
            powers = peaks.log2().ceil()
            tensors, steps = {"weight_scale": (powers + 127).byte()}, 2**powers
        else:
            factor = peaks.max() / 448
            scales = (peaks / factor).to(torch.float8_e4m3fn)
            tensors = {"weight_scale": scales, "weight_scale_2": factor, "input_scale": factor + 1}
            steps = scales.float() * factor
        pairs, values = round_to_fp4(weight, steps.repeat_interleave(size, dim=1))
        return tensors | {"weight": pairs}, values


class MixedModelOpt:
    """FP8 for the modules that match `pattern`, and NVFP4 for the others."""

    def __init__(self, pattern):
        self.pattern, self.layers = pattern, {}

    def of(self, module):
        writer = ModelOpt("FP8" if re.search(self.pattern, module) else "W4A16_NVFP4")
        self.layers[module] = {"quant_algo": writer.algorithm}
        return writer

    def config(self):
        return ModelOpt("MIXED_PRECISION").config() | {"quantized_layers": self.layers}


class Compressed:
    """`weights` are the library's `QuantizationArgs`."""

    def __init__(self, layout, **weights):
        self.layout, self.weights = layout, weights

    def scheme(self):
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

        return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**self.weights))

    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        groups = {"group_0": self.scheme()}
        config = QuantizationConfig(config_groups=groups, format=self.layout, ignore=["lm_head"])
        return config.model_dump(mode="json") | {"quantization_status": "compressed"}

    def write(self, weight):
        from compressed_tensors.compressors import BaseCompressor

        scheme, compressor = self.scheme(), BaseCompressor.get_value_from_registry(self.layout)
        tensors = compressor.compress(
            {"weight": weight} | calibrate(weight, scheme.weights), scheme
        )
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()


class CompressedFp4(Compressed):
    def __init__(self, preset):
        self.layout, self.preset = f"{preset.lower()}-pack-quantized", preset

    def scheme(self):
        from compressed_tensors.quantization import preset_name_to_scheme

        return preset_name_to_scheme(self.preset, ["Linear"])

    def write(self, weight):
        """The library decompresses to bfloat16, so its steps are repeated in float32."""
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import dequantize

        tensors, _ = super().write(weight)
        scales, factor = tensors["weight_scale"], tensors.get("weight_global_scale")
        values = dequantize(
            unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32),
            (decompress_mx_scale(scales) if factor is None else scales).float(),
            args=self.scheme().weights,
            global_scale=factor,
        )
        return tensors | ({} if factor is None else {"input_global_scale": factor + 1}), values


def calibrate(weight, arguments):
    """What llm-compressor's min-max observer would find."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    outputs, inputs = weight.shape
    rows, columns = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    low, high = (
        sign * F.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    factor = generate_gparam(*weight.aminmax()) if arguments.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(low, high, arguments, factor)
    tensors = {"weight_scale": scales, "weight_zero_point": zeros}
    return tensors if factor is None else tensors | {"weight_global_scale": factor}
