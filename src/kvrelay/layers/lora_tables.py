"""One rank's memory for the embeddings and heads that adapters bring by `modules_to_save`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import EMBEDDING, HEAD
from kvrelay.kernels.interface import Kernels, SavedTables


class TableBank:
    """A GPU sets `capacity` tables aside at once, by default none. A CPU keeps what it is given."""

    def __init__(
        self, spec: DecoderSpec, kernels: Kernels[Any], slots: int, capacity: int | None
    ) -> None:
        device, modules = kernels.device, (EMBEDDING, HEAD)
        self._is_on_host = device.type == "cpu"
        usable = len(modules) * slots
        default = usable if self._is_on_host else 0
        self.capacity = default if capacity is None else min(capacity, usable)
        # Empty without capacity, so that steps launch nothing for it.
        self.by_module = {
            module: SavedTables(torch.zeros(slots, dtype=torch.int64, device=device), {})
            for module in (modules if self.capacity else ())
        }
        shape = max(spec.embedding_rows, spec.vocab_size), spec.hidden_size
        self._spare = [
            torch.empty(shape, dtype=kernels.weight_dtype, device=device)
            for _ in range(0 if self._is_on_host else self.capacity)
        ]
        self._buffers: dict[int, list[Tensor]] = {}  # by slot

    def install(self, slot: int, tables: Mapping[str, Tensor]) -> None:
        """Between steps, into an empty slot."""
        for module, table in tables.items():
            if not self._is_on_host:
                self._buffers.setdefault(slot, []).append(buffer := self._spare.pop())
                table = buffer[: len(table)].copy_(table)
            self.by_module[module].matrices[slot] = table
            self.by_module[module].addresses[slot] = table.data_ptr()

    def release(self, slot: int) -> None:
        self._spare += self._buffers.pop(slot, ())
        for addresses, matrices in self.by_module.values():
            addresses[slot] = 0
            matrices.pop(slot, None)
