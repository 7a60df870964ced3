"""The CPUs and GPUs that each worker requests from Ray."""

import math

from kvrelay.config.settings import EngineSettings, RaySettings
from kvrelay.errors import SetupError

_FINEST_SHARE = 10_000  # Ray counts resources in these parts

Bundle = dict[str, float]


def worker_cpus(role: str, engine: EngineSettings) -> int:
    return engine.ranks_of(role) * (engine.cpu_threads or 1)


def resource_bundles(
    roles: list[str], engine: EngineSettings, ray: RaySettings, gpus: float, can_grow: bool
) -> list[Bundle]:
    """One for each worker, whose ranks share a node. `gpus` are those that the cluster has now."""
    bundles: list[Bundle] = [{"CPU": worker_cpus(role, engine)} for role in roles]
    if engine.backend == "cpu" or not (gpus or engine.backend in ("triton", "flashinfer")):
        return bundles
    sharers, ranks = ray.ray_workers_per_gpu, [engine.ranks_of(role) for role in roles]
    if sharers > 1 and max(ranks) > 1:
        raise SetupError("Ray shares no GPUs among tensor-parallel workers: drop one of the two.")
    needed = math.ceil(sum(ranks) / sharers)
    if needed > gpus and not can_grow:
        raise SetupError(
            f"The workers need {needed} GPUs, and Ray finds {gpus:g} here: lower --prefill or "
            "--decode, or raise --ray-workers-per-gpu."
        )
    share = _FINEST_SHARE // sharers / _FINEST_SHARE
    return [bundle | {"GPU": count * share} for bundle, count in zip(bundles, ranks, strict=True)]
