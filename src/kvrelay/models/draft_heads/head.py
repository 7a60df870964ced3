"""What a proposer needs of a draft head, whatever its layout."""

from abc import ABC, abstractmethod

from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.loader.reader import TensorSource


class DraftHead(ABC):
    """It runs whole on one rank. A row is a token, and the `hidden` state of the token before it.

    `combine`, `store` and `draft` make only kernel calls, so that they can be captured, and change
    none of their arguments but `kv`. Positions are plain ones, below `spec.context_length`.
    """

    spec: DecoderSpec  # of its one layer
    id: str  # covers its config and quantization, and its checkpoint if that is not the target's
    size: int  # in bytes, without what it shares with the target
    # The target's states that it reads: i is the residual going into layer i, or out of the last.
    target_layers: tuple[int, ...]
    token_ids: Tensor | None  # int64: the target's id for each logit, if the vocabulary is reduced

    @abstractmethod
    def combine(self, features: Tensor) -> Tensor:
        """From the states of `target_layers`, side by side, to `hidden`."""

    @abstractmethod
    def store(self, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> None:
        """Run only until the rows' KV is written."""

    @abstractmethod
    def draft(self, hidden: Tensor, batch: ForwardBatch, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Write the rows' KV, and return their logits and the `hidden` of the rows after them."""

    @abstractmethod
    def overwrite(self, source: TensorSource) -> None:
        """After a weight update: reread, in place, what came from the target's checkpoint."""
