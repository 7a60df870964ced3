"""A checkpoint's tensors by the decoder's names, whatever the family calls them."""

import math

import torch.nn.functional as F
from torch import Tensor

from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.dummy import DummyCheckpoint
from kvrelay.models.naming import EMBEDDING, HEAD, Stored
from kvrelay.models.spec import DecoderSpec

TensorSource = Checkpoint | DummyCheckpoint


class Reader:
    """Gives whole tensors, on the host: a rank cuts out its own part."""

    def __init__(self, source: TensorSource, spec: DecoderSpec) -> None:
        self.source = source
        self._spec = spec
        self._naming = naming = spec.naming
        embedding = f"{naming.renamed(EMBEDDING)}.weight"
        bodies = (body for body in ("", *naming.other_bodies) if body + embedding in source)
        heads = (head for head in naming.other_heads if f"{head}.weight" in source)
        self._body, self._head = next(bodies, naming.body), next(heads, naming.head)
        self._fused: dict[str, Tensor] = {}  # the last one read, whose other parts come next

    def stored(self, module: str, outputs: int) -> Stored:
        """With its full name in this checkpoint. A tied head may be there only as the embedding."""
        if module != HEAD:
            stored = self._naming.stored(module, outputs)
            return stored._replace(module=self._body + stored.module)
        if self._spec.tied_embeddings and not self.has_head:
            return self.stored(EMBEDDING, outputs)
        return Stored(self._head, outputs, None, False)

    @property
    def has_head(self) -> bool:
        return f"{self._head}.weight" in self.source

    def matrix(self, module: str, outputs: int, inputs: int) -> Tensor:
        stored = self.stored(module, outputs)
        name = f"{stored.module}.weight"
        if name in self._fused:
            whole = self._fused[name]
        elif stored.is_transposed:
            whole = self.source.read(name, inputs, stored.outputs).T
        else:
            whole = self.source.read(name, stored.outputs, inputs)
        self._fused = {name: whole} if stored.outputs > outputs else {}
        if module == HEAD and self._spec.normalizes_head:
            return F.normalize(whole.float())
        return stored.pick(whole)

    def vector(self, module: str, kind: str, *shape: int) -> Tensor:
        """A bias or a gain, flattened: it has an entry for each output."""
        stored = self.stored(module, outputs := math.prod(shape))
        stored_shape = shape if stored.outputs == outputs else (stored.outputs,)
        return stored.pick(self.source.read(f"{stored.module}.{kind}", *stored_shape).flatten())

    def leave_to_other_ranks(self, module: str) -> None:
        """Its tensors, and those of the modules in it, are not left over."""
        self.source.pass_over(f"{self._body}{self._naming.renamed(module)}.")

    def check_all_read(self) -> None:
        ignored = ("rotary_emb.inv_freq", f"{self._head}.weight")
        unused = self._spec.quantization.unused if self._spec.quantization else ()
        self.source.check_all_read(ignored, self._naming.unused + unused)
