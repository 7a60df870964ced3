"""One line for each call that runs a prompt. It holds ids and numbers, and never any text."""

import json
import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from kvrelay.telemetry.logs import ACCESS_LOGGER
from kvrelay_router.core.request import MAX_ID_CHARACTERS
from kvrelay_router.core.request_state import RequestStats

log = logging.getLogger(ACCESS_LOGGER)

ID_HEADER = "x-request-id"


def stage_times(
    total: float, prepared: float, first_token: float, route: RequestStats | None
) -> dict[str, float]:
    """In milliseconds that add up to `total`. The arguments are seconds since the call arrived.

    A worker's times may cover several attempts, so each stage is cut to what is left for it.
    """
    waits = (route.queue_seconds, route.pull_seconds) if route else (0.0, 0.0)
    ends = [min(each, first_token) for each in accumulate(waits, initial=prepared)]
    marks = [round(1e4 * each) for each in (0, *ends, first_token, total)]
    names = ("prepare_ms", "queue_ms", "kv_ms", "first_token_ms", "decode_ms")
    stages = {name: (b - a) / 10 for name, (a, b) in zip(names, pairwise(marks), strict=True)}
    return {"total_ms": marks[-1] / 10, **stages}


def write(
    ids: Mapping[str, str], figures: Mapping[str, object], routes: Sequence[RequestStats]
) -> None:
    """Values are JSON, so that a caller's id cannot pass for another field or another line."""
    fields = {
        **{name: value[:MAX_ID_CHARACTERS] for name, value in ids.items() if value},
        **figures,
        "decode_workers": sorted({route.decode_worker for route in routes}),
        "prefill_workers": sorted({route.prefill_worker or "" for route in routes} - {""}),
    }
    pairs = (f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in fields.items())
    log.info("%s", " ".join(pairs))
