"""Which weights a worker is to serve under a desired state, and their version in responses."""

import re

from kvrelay.v1 import worker_pb2 as pb

_DERIVED_VERSION = re.compile("auto-[0-9a-f]{12}")


def recency(desired: pb.DesiredState) -> tuple[int, int]:
    """Orders desired states. The greatest is the one in force."""
    return desired.epoch, desired.tiebreak


def is_replaced(startup: pb.WeightsSource, update: pb.WeightsSource) -> bool:
    """An update replaces the --model that the fleet had, but not the one of a later rollout."""
    if not update.id:
        return False
    if any(each.id == startup.id for each in (update, *update.replaces)):
        return True
    if _is_same_path(startup, update):  # overwritten since, so the update's weights are gone
        return False
    return any(_is_same_path(startup, each) for each in update.replaces)


def _is_same_path(one: pb.WeightsSource, other: pb.WeightsSource) -> bool:
    return (one.path, one.revision) == (other.path, other.revision)


def wanted_weights_id(worker: pb.WorkerDescription, desired: pb.DesiredState) -> str:
    if is_replaced(worker.startup_weights, desired.weights):
        return desired.weights.id
    return worker.startup_weights.id


def version_of(weights_id: str, desired: pb.DesiredState) -> str:
    """The operator's label if it is for these weights, and otherwise one from their content."""
    label = desired.weights.version if desired.weights.id == weights_id else ""
    return label or derived_version(weights_id)


def derived_version(weights_id: str) -> str:
    return f"auto-{weights_id[:12]}"


def names_other_weights(label: str, weights_id: str, desired: pb.DesiredState) -> bool:
    if _DERIVED_VERSION.fullmatch(label):
        return label != derived_version(weights_id)
    given = {each.version: each.weights_id for each in desired.labels}
    return given.get(label, weights_id) != weights_id
