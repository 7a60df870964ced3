"""Logit bias and penalties, as edits to the few tokens that they concern."""

import copy
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kernels.devices import uploaded


class TokenEdits:
    """For one sequence: logit = repeat_penalized(logit + bias) - offset."""

    def __init__(self, params: SamplingParams, repeated: np.ndarray) -> None:
        """`repeated` are the prompt's tokens that the repetition penalty is for."""
        biased = np.array([token for token, _ in params.logit_bias], np.int64)
        is_edited = np.bincount(np.concatenate([biased, repeated])) > 0
        ids = np.flatnonzero(is_edited)
        biases, divisors = np.zeros(len(is_edited), np.float32), np.ones(len(is_edited), np.float32)
        biases[biased] = [amount for _, amount in params.logit_bias]
        divisors[repeated] = params.repetition_penalty

        self.ids = array("q", ids.tobytes())
        self.biases = array("f", biases[ids].tobytes())
        self.divisors = array("f", divisors[ids].tobytes())
        self.offsets = array("f", [0]) * len(ids)
        self.has_penalties = params.has_penalties
        self._params = params
        self._sorted = len(ids)  # the first of `ids`, which need no entry in `_indexes`
        self._indexes: dict[int, int] = {}
        self._counts: dict[int, int] = {}

    def count(self, token: int) -> None:
        """`token` has joined the output."""
        params, index = self._params, self._index(token)
        self._counts[token] = times = self._counts.get(token, 0) + 1
        self.divisors[index] = params.repetition_penalty
        self.offsets[index] = params.frequency_penalty * times + params.presence_penalty

    def copy(self) -> "TokenEdits":
        other = copy.copy(self)
        for name in ("ids", "biases", "divisors", "offsets", "_indexes", "_counts"):
            setattr(other, name, copy.copy(getattr(self, name)))
        return other

    def _index(self, token: int) -> int:
        index = bisect_left(self.ids, token, hi=self._sorted)
        if index < self._sorted and self.ids[index] == token:
            return index
        if token not in self._indexes:
            self._indexes[token] = len(self.ids)
            self.ids.append(token)
            self.biases.append(0)
            self.divisors.append(1)
            self.offsets.append(0)
        return self._indexes[token]


def apply_edits(logits: Tensor, edits: Sequence[tuple[int, TokenEdits]]) -> None:
    """Edit the given rows in place, all at once."""

    def joined(parts: "Iterable[array[Any]]", dtype: torch.dtype) -> Tensor:
        # Not row by row with NumPy, which would give up the GIL and wait for it each time.
        return torch.frombuffer(bytearray().join(parts), dtype=dtype)

    counts = [len(each.ids) for _, each in edits]
    if not any(counts):
        return
    row_starts = np.repeat([row * logits.shape[1] for row, _ in edits], counts)
    ids = joined((each.ids for _, each in edits), torch.int64)
    indexes = uploaded(ids + torch.from_numpy(row_starts), logits.device)
    biases = uploaded(joined((each.biases for _, each in edits), torch.float32), logits.device)
    divisors = uploaded(joined((each.divisors for _, each in edits), torch.float32), logits.device)
    offsets = uploaded(joined((each.offsets for _, each in edits), torch.float32), logits.device)
    flat = logits.view(-1)
    values = flat[indexes] + biases
    flat[indexes] = torch.where(values > 0, values / divisors, values * divisors) - offsets
