"""The head of a classifier or reward model, which runs on the host after pooling."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


def scores(head: Sequence[tuple[Tensor, Tensor | None]], state: np.ndarray) -> np.ndarray:
    """Avoids BLAS, whose sums depend on its number of threads."""
    for index, (matrix, bias) in enumerate(head):
        state = np.einsum("oi,i->o", matrix.numpy(), np.maximum(state, 0) if index else state)
        if bias is not None:
            state = state + bias.numpy()
    return state
