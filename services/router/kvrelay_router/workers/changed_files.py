"""Notices files that were overwritten under the fleet: one path gave workers different contents."""

from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.rpc.desired_state import is_replaced
from kvrelay.rpc.identity import flags_in_words
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.workers.client import WorkerClient


class _Source(NamedTuple):
    path: str
    revision: str = ""
    reading: str = ""  # with other flags, the same files give another id
    adapter: str = ""  # its name, if they are an adapter's


class ChangedFiles:
    """Keeps earlier ids, since a worker that restarts may be the only one with the old files."""

    def __init__(self) -> None:
        self._first_ids: dict[_Source, str] = {}
        self._changed: set[_Source] = set()

    def notices(
        self, members: list[WorkerClient], desired: pb.DesiredState
    ) -> dict[WorkerClient, str]:
        """What to tell the operator, about each worker that was started from such files."""
        sources = {client: dict(_startup_files(client, desired)) for client in members}
        if members:
            in_use = {source for found in sources.values() for source in found}
            self._first_ids = {x: first for x, first in self._first_ids.items() if x in in_use}
            self._changed &= in_use
        # A worker that found the updated weights there is as desired, and is not listed.
        updated_from = desired.weights.path, desired.weights.revision
        for found in sources.values():
            for source, files_id in found.items():
                first_id = self._first_ids.setdefault(source, files_id)
                if files_id != first_id or (source.path, source.revision) == updated_from:
                    self._changed.add(source)
        return {
            client: " ".join(_notice(source) for source in found if source in self._changed)
            for client, found in sources.items()
        }


def _startup_files(client: WorkerClient, desired: pb.DesiredState) -> Iterator[tuple[_Source, str]]:
    """Those from its flags that it still serves. Workers verify the desired state's by hash."""
    worker, weights = client.description, client.description.startup_weights
    if weights.id and not is_replaced(weights, desired.weights):
        reading = f"{flags_in_words(worker.model_flags)} {worker.rope_length}"
        yield _Source(weights.path, weights.revision, reading), weights.id
    if not desired.epoch:
        for name, adapter in sorted(client.applied.desired.adapters.items()):
            yield _Source(adapter.path, adapter=name), adapter.id


def _notice(source: _Source) -> str:
    if source.adapter:
        return (
            f"The files of the adapter {source.adapter!r} at {source.path!r} changed while they "
            "were served: /load_lora_adapter with this name and path brings every "
            "worker to the present ones."
        )
    revision = f", revision {source.revision!r}," if source.revision else ""
    return (
        f"The files at {source.path!r}{revision} changed while they were served: "
        "/update_weights_from_disk with this path brings every worker to the present ones."
    )
