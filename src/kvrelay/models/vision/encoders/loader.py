"""Fills transformers' modules from a checkpoint, through the loader, so that updates reach them."""

import functools
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.errors import SetupError
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.loader.reader import WeightReader
from kvrelay.loader.weight_loader import CheckingLoader, WeightLoader
from kvrelay.models.vision.common import parse_config
from kvrelay.models.vision.encoders.base import Encode, VisionEncoder
from kvrelay.models.vision.encoders.ops import ATTENTION, ThreadedLinear, register_attention

_BUILDING = threading.Lock()  # `no_init_weights` patches torch for the whole process


class EncoderLoader:
    """On a CPU all is float32, except a bfloat16 model's matrices if the CPU can multiply those.

    Callers may only store what it returns: while new weights are checked, that has no values.
    """

    def __init__(self, loader: WeightLoader) -> None:
        self._loader = loader
        self._device = loader.kernels.device
        self._dtype = self._matrix_dtype = loader.kernels.weight_dtype
        if self._device.type == "cpu":
            self._dtype = torch.float32
            if not (self._matrix_dtype == torch.bfloat16 and _multiplies_bfloat16()):
                self._matrix_dtype = torch.float32

    def module(
        self, build: Callable[[], nn.Module], prefixes: Sequence[str], with_buffers: bool = False
    ) -> Any:
        """Its parameters, and perhaps its saved buffers, are under whichever prefix has them."""
        module = _blank(build)
        saved = module.state_dict().keys() if with_buffers else ()
        for path, owner in list(module.named_modules()):
            dtype = self._matrix_dtype if type(owner) is nn.Linear else self._dtype
            buffers = (
                each for each in owner.named_buffers(path, recurse=False) if each[0] in saved
            )
            for name, blank in [*owner.named_parameters(path, recurse=False), *buffers]:
                held = self._tensor([prefix + name for prefix in prefixes], blank.shape, dtype)
                setattr(owner, name.rpartition(".")[2], held)
            if type(owner) is nn.Linear and path:
                module.set_submodule(path, ThreadedLinear(owner))
        if type(module) is nn.Linear:
            module = ThreadedLinear(module)
        return module if isinstance(self._loader, CheckingLoader) else module.to(self._device)

    def tensor(self, names: Sequence[str], *shape: int, rows: int | None = None) -> Tensor:
        """A parameter outside any module, under whichever of `names` it has; or its first rows."""
        return self._tensor(names, shape, self._dtype, rows)

    def skip(self, prefixes: Sequence[str], *modules: str) -> None:
        """The checkpoint may have these, and they are not used."""
        for prefix in prefixes:
            for module in modules:
                self._loader.reader.source.skip(f"{prefix}{module}.")

    def encoder(self, encode: Encode) -> VisionEncoder:
        kernels = self._loader.kernels
        threads = kernels.threads if isinstance(kernels, CpuKernels) else None
        return VisionEncoder(encode, self._device, self._dtype, threads)

    def _tensor(
        self,
        names: Sequence[str],
        shape: Sequence[int],
        dtype: torch.dtype,
        rows: int | None = None,
    ) -> Tensor:
        loader, device = self._loader, self._device

        def place(values: Tensor) -> Tensor:
            loader.size += values.numel() * dtype.itemsize
            return nn.Parameter(values.to(device, dtype, copy=True), requires_grad=False)

        return loader.load(functools.partial(_read, names, shape, rows), place, Tensor.copy_)


def config_from_json(config: str, config_class: Any = None) -> Any:
    """From `VisionSpec.config`. `config_class` is for a model_type that transformers lacks."""
    values = json.loads(config) | {"attn_implementation": ATTENTION}
    model_type = values.pop("model_type")
    return config_class(**values) if config_class else parse_config(model_type, values)


def _blank(build: Callable[[], nn.Module]) -> nn.Module:
    """With its buffers, and with parameters whose memory is never touched."""
    from transformers.initialization import no_init_weights

    register_attention()
    try:
        with _BUILDING, no_init_weights():
            return build().eval().requires_grad_(False)
    except Exception as error:  # transformers raises every kind
        raise SetupError(
            f"config.json describes no vision encoder that transformers can build ({error!r:.200})."
        ) from error


def _read(
    names: Sequence[str], shape: Sequence[int], rows: int | None, reader: WeightReader
) -> Tensor:
    name = next((name for name in names if name in reader.source), names[0])
    whole = reader.source.read(name, *shape)
    return whole if rows is None else whole[:rows]


def _multiplies_bfloat16() -> bool:
    """Elsewhere torch emulates it, which is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())
