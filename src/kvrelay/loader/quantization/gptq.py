"""GPTQ checkpoints: int32 words of consecutive inputs, and of consecutive outputs' zero points."""

from kvrelay.config.quantization import GptqSpec
from kvrelay.kernels.quantized import Format, QuantizedMatrix
from kvrelay.loader.quantization.stored_module import StoredModule, unpack, word_count

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_gptq(spec: GptqSpec, module: StoredModule) -> QuantizedMatrix | None:
    if "qweight" not in module:
        return None
    bits, outputs, count = spec.bits, module.outputs, module.group_count(spec.group_size)
    words = module.read("qweight", "I32", word_count(module.inputs, bits), outputs)
    zeros = module.read("qzeros", "I32", count, word_count(outputs, bits))
    if spec.lowered_zeros:  # word by word, since a zero point of 0 borrowed from the next
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]
    return QuantizedMatrix(
        Format.UINT4 if bits == 4 else Format.UINT8,
        codes=unpack(words.T, bits, module.inputs),
        scales=module.scales("scales", count, outputs).T,
        groups=module.groups("g_idx", spec.group_size, spec.shuffled),
        zeros=unpack(zeros, bits, outputs).T.short(),
        shuffled=spec.shuffled,
    )
