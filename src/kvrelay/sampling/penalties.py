"""Logit bias and penalties, as edits to the few tokens that they concern."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.devices import uploaded
from kvrelay.sampling.params import Penalties


class TokenEdits:
    """For one sequence: logit = repeat_penalized(logit + bias) - offset."""

    def __init__(
        self, bias: Iterable[tuple[int, float]], penalties: Penalties, prompt: list[int]
    ) -> None:
        self.ids = array("q")
        self.biases, self.divisors, self.offsets = array("f"), array("f"), array("f")
        self._penalties = penalties
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token, amount in bias:
            self.biases[self._place(token)] = amount
        if penalties.repetition != 1:
            for token in set(prompt):
                self.divisors[self._place(token)] = penalties.repetition

    def count(self, token: int) -> None:
        """`token` has joined the output."""
        penalties, place = self._penalties, self._place(token)
        self._counts[token] = times = self._counts.get(token, 0) + 1
        self.divisors[place] = penalties.repetition
        self.offsets[place] = penalties.frequency * times + penalties.presence

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.biases.append(0)
            self.divisors.append(1)
            self.offsets.append(0)
        return self._places[token]


def apply_edits(logits: Tensor, edits: Sequence[tuple[int, TokenEdits]]) -> None:
    """Edit the given rows in place, all at once."""

    def joined(parts: Iterable[np.ndarray]) -> Tensor:
        return uploaded(torch.from_numpy(np.concatenate(list(parts))), logits.device)

    places = joined(np.array(each.ids) + row * logits.shape[1] for row, each in edits)
    biases = joined(np.array(each.biases) for _, each in edits)
    divisors = joined(np.array(each.divisors) for _, each in edits)
    offsets = joined(np.array(each.offsets) for _, each in edits)
    flat = logits.view(-1)
    values = flat[places] + biases
    flat[places] = torch.where(values > 0, values / divisors, values * divisors) - offsets
