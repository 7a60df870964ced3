"""The version and timeouts of the internal protocol: worker.proto, metrics.proto, rank.proto."""

import hashlib

# Raise it in any release that changes those protos, or what their fields mean (such as how a page
# is hashed). Routers and workers of different versions refuse each other. 0.1.0 sends none: 0.
PROTOCOL_VERSION = 1

HEARTBEAT_SECONDS = 1.0
# A frozen peer keeps its connections open, so silence is the only sign of it.
SILENCE_SECONDS = 8.0
PROPOSAL_SECONDS = 1800.0  # to fetch and check a checkpoint on every worker
OFFER_SECONDS = 1.0  # to pin cached pages for a peer, which can otherwise compute them
MAX_STORED_RESPONSE_BYTES = 16 * 2**20  # with its history
STORED_COPIES = 2
STORE_SECONDS = 2.0  # for a call to a worker's ResponseStore


def storage_rank(response_id: str, worker_id: str) -> bytes:
    """A response goes to the workers of lowest rank (rendezvous hashing), on which all agree."""
    return hashlib.sha256(f"{worker_id} {response_id}".encode()).digest()


def version_mismatch(**versions: int) -> str:
    """The reason for a refusal. Takes the version of each side by its name, as in `router=1`."""
    sides = " and ".join(
        f"the {side} has {version or '0 (kvrelay 0.1.0)'}" for side, version in versions.items()
    )
    return f"the internal protocol versions differ ({sides}): run the same release on both"
