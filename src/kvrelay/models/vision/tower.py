"""What the engine asks of a vision tower."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor


class Tower(Protocol):
    def features(self, tensors: Mapping[str, Tensor], on_progress: Callable[[], None]) -> Tensor:
        """One image or video as `[rows, hidden]`, the same bit for bit whatever else is running.

        It runs on a thread beside the steps. `on_progress` is to be called for each layer of each
        tile, and raises to stop the work. Tensors that do not fit raise `InvalidRequest`.
        """
