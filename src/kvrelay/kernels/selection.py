"""Chooses the back end, and says why when it is not the fast one."""

import logging
import os
from typing import Any

import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.settings import EngineSettings

log = logging.getLogger(__name__)


def select_kernels(settings: EngineSettings, dtype: torch.dtype) -> Kernels[Any]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend = settings.backend
    if backend == "auto":
        backend = "triton" if device.type == "cuda" else "cpu"
    try:
        if backend == "cpu":
            return _cpu_kernels(dtype, settings.cpu_threads)
        if backend == "triton":
            return _triton_kernels(dtype, device)
    except SetupError as error:
        if settings.backend != "auto":
            raise
        log.warning("%s Until then, the much slower reference back end is used.", error)
    if settings.cpu_threads:
        torch.set_num_threads(settings.cpu_threads)
    return ReferenceKernels(dtype, device)


def _cpu_kernels(dtype: torch.dtype, threads: int | None) -> CpuKernels:
    kernels = CpuKernels(dtype, threads)
    torch.set_num_threads(1)  # torch's own pool would spin on the cores that the kernels need
    return kernels


def _triton_kernels(dtype: torch.dtype, device: torch.device) -> Kernels[Any]:
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("The triton back end needs an NVIDIA GPU: use --backend cpu here.")
    try:
        from kvrelay.kernels.triton.backend import TritonKernels
    except ModuleNotFoundError as error:
        raise SetupError("The triton back end needs Triton: install the `gpu` extra.") from error
    return TritonKernels(dtype, device)
