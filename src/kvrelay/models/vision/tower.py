"""What the engine asks of a vision tower."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from kvrelay.models.vision.parts import Parts

Encoder = Callable[[Mapping[str, Tensor]], Tensor]  # what a family writes of `Tower.features`


class Tower(Protocol):
    def features(self, tensors: Mapping[str, Tensor], on_progress: Callable[[], None]) -> Tensor:
        """One image or video as `[rows, hidden]`, the same bit for bit whatever else is running.

        It runs on a thread beside the steps. `on_progress` is called many times in each layer, from
        any thread, and raises to stop the work. Tensors that do not fit raise `InvalidRequest`.
        """


class TowerSpec(Protocol):
    """A frozen dataclass. New weights are accepted only if theirs is equal."""

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Of all its tensors in any layout, each with its dot. Other ranks pass over them."""

    def load(self, parts: "Parts") -> Encoder: ...
