"""What answers and `/model_info` say about the weights and workers behind them."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from kvrelay.rpc.desired_state import version_of
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.core.cluster import ModelCatalog


def fingerprint_of(worker: pb.WorkerDescription, numerics_of_peers: Iterable[str]) -> str:
    """Peers with the same weights count too: they may compute its KV, or finish its stream."""
    others = sorted(set(numerics_of_peers) - {worker.numerics})
    covered = "\n".join([worker.model_id, worker.numerics, *others])
    return "fp_" + hashlib.sha256(covered.encode()).hexdigest()[:12]


def catalog_of(decoders: list[pb.WorkerDescription], desired: pb.DesiredState) -> ModelCatalog:
    """`decoders` are those that take new requests. With none, the desired weights are listed."""
    served = [(each.weights_id, each.loaded_weights.path) for each in decoders]
    if not served and desired.weights.id:
        served = [(desired.weights.id, desired.weights.path)]
    workers = Counter(weights_id for weights_id, _ in served)
    paths = dict(served)
    versions = {version_of(each, desired): paths[each] for each, _ in workers.most_common()}
    version, path = next(iter(versions.items()), ("", ""))
    adapters = {name: source.path for name, source in sorted(desired.adapters.items())}
    return ModelCatalog(path, version, adapters, versions)
