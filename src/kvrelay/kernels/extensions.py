"""Each back end's kernels for experts and for latent attention, for `Kernels.extension`."""

from typing import Any

from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.cpu.experts import CpuExperts
from kvrelay.kernels.cpu.latent import CpuLatent
from kvrelay.kernels.experts import ExpertKernels
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.latent import LatentKernels
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.kernels.reference.experts import ReferenceExperts
from kvrelay.kernels.reference.latent import ReferenceLatent


def expert_kernels(kernels: Kernels[Any]) -> ExpertKernels[Any]:
    if isinstance(kernels, ReferenceKernels):
        return ReferenceExperts(kernels)
    if isinstance(kernels, CpuKernels):
        return CpuExperts(kernels)
    from kvrelay.kernels.triton.backend import TritonKernels
    from kvrelay.kernels.triton.experts import TritonExperts

    assert isinstance(kernels, TritonKernels)
    return TritonExperts(kernels)


def latent_kernels(kernels: Kernels[Any]) -> LatentKernels[Any]:
    if isinstance(kernels, ReferenceKernels):
        return ReferenceLatent()
    if isinstance(kernels, CpuKernels):
        return CpuLatent(kernels)
    from kvrelay.kernels.triton.backend import TritonKernels
    from kvrelay.kernels.triton.latent import TritonLatent

    assert isinstance(kernels, TritonKernels)
    if kernels.name != "flashinfer":
        return TritonLatent(kernels)
    from kvrelay.kernels.flashinfer.backend import FlashInferKernels

    assert isinstance(kernels, FlashInferKernels)
    return kernels.latent
