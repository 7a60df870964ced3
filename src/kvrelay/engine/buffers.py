"""Steps are copied into tensors that never move, so that a captured step finds them again."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.devices import upload, uploaded
from kvrelay.kernels.interface import NO_ADAPTER, NO_SLOT, Batch, Embeds
from kvrelay.scheduler.step import Step


def host_batch(step: Step, padding: int, adapter_slots: Mapping[str, int] | None = None) -> Batch:
    """`step`, followed by `padding` sequences that store nothing and attend to nothing."""
    rows, zeros = len(step.tokens), array("i", [0]) * padding
    embeds = None
    if step.embeds:
        values = torch.frombuffer(step.embeds, dtype=torch.float32)
        embeds = Embeds(as_tensor(step.embedded_rows), values.view(len(step.embedded_rows), -1))
    return Batch(
        tokens=as_tensor(step.tokens + zeros),
        positions=as_tensor(step.positions + zeros),
        slots=as_tensor(step.slots + array("i", [NO_SLOT]) * padding),
        row_starts=as_tensor(step.row_starts + array("i", range(rows + 1, rows + padding + 1))),
        kv_lengths=as_tensor(step.kv_lengths + zeros),
        page_starts=as_tensor(step.page_starts + step.page_starts[-1:] * padding),
        pages=as_tensor(step.pages),
        most_rows=step.most_rows,
        adapters=row_adapters(step, padding, adapter_slots),
        embeds=embeds,
    )


def row_adapters(
    step: Step, padding: int, adapter_slots: Mapping[str, int] | None
) -> Tensor | None:
    if not step.adapter_rows:
        return None
    assert adapter_slots
    slots = np.full(len(step.tokens) + padding, NO_ADAPTER, np.int32)
    for adapter, first, stop in step.adapter_rows:
        slots[first:stop] = adapter_slots[adapter]
    return torch.from_numpy(slots)


def as_tensor(values: "array[int]") -> Tensor:
    return torch.from_numpy(np.asarray(values))


class StepBuffers:
    def __init__(self, rows: int, sequences: int, pages: int, device: torch.device) -> None:
        capacities = {
            "tokens": rows,
            "positions": rows,
            "slots": rows,
            "row_starts": sequences + 1,
            "kv_lengths": sequences,
            "page_starts": sequences + 1,
            "pages": pages,
        }
        self._buffers = {
            name: torch.zeros(capacity, dtype=torch.int32, device=device)
            for name, capacity in capacities.items()
        }
        self._adapters = torch.zeros(rows, dtype=torch.int32, device=device)

    def write(self, host: Batch) -> Batch:
        """On a GPU the copies queue behind the step that is still reading the buffers."""
        views: dict[str, Any] = {}
        for name, buffer in self._buffers.items():
            values: Tensor = getattr(host, name)
            views[name] = upload(values, buffer[: len(values)])
        views["pages"] = self._buffers["pages"]  # a replay has other lengths than its capture
        if host.adapters is not None:
            views["adapters"] = upload(host.adapters, self._adapters[: len(host.adapters)])
        embeds = host.embeds and Embeds(*(uploaded(e, self._adapters.device) for e in host.embeds))
        return Batch(**views, most_rows=host.most_rows, embeds=embeds)
