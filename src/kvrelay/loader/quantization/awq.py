"""AWQ checkpoints in the GEMM layout: each int32 word holds eight outputs of one input."""

from torch import Tensor

from kvrelay.config.quantization import AwqSpec
from kvrelay.kernels.quantized import Format, QuantizedMatrix, even_groups
from kvrelay.loader.quantization.stored_module import StoredModule, unpack, word_count


def read_awq(spec: AwqSpec, module: StoredModule) -> QuantizedMatrix | None:
    if "qweight" not in module:
        return None
    inputs, outputs, count = module.inputs, module.outputs, module.group_count(spec.group_size)
    words = word_count(outputs, 4)
    return QuantizedMatrix(
        Format.UINT4,
        codes=_by_output(module.read("qweight", "I32", inputs, words))[:outputs],
        scales=module.scales("scales", count, outputs).T,
        groups=even_groups(inputs, spec.group_size or inputs),
        zeros=_by_output(module.read("qzeros", "I32", count, words))[:outputs].short(),
    )


def _by_output(words: Tensor) -> Tensor:
    """A word has its four even outputs first, and then its four odd ones."""
    fields = unpack(words, 4, 8 * words.shape[1]).view(len(words), -1, 2, 4)
    return fields.mT.flatten(1).T.contiguous()
