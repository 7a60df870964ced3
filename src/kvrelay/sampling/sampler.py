"""Draws a token for each row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.devices import downloaded, uploaded
from kvrelay.kernels.interface import Kernels, SamplingBatch
from kvrelay.sampling.params import SampledToken, SamplingParams
from kvrelay.sampling.randomness import uniform


@dataclass(frozen=True, slots=True)
class Samples:
    """On the device at first, where the next step can take `tokens` from."""

    tokens: Tensor
    logprobs: Tensor
    top: dict[int, tuple[Tensor, Tensor]]  # for the rows that asked: ids, and their logprobs

    def downloaded(self) -> "Samples":
        top = {row: (downloaded(ids), downloaded(best)) for row, (ids, best) in self.top.items()}
        return Samples(downloaded(self.tokens), downloaded(self.logprobs), top)

    def to_list(self) -> list[SampledToken]:
        tokens = list(map(SampledToken, self.tokens.tolist(), self.logprobs.tolist()))
        for row, (ids, logprobs) in self.top.items():
            pairs = tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))
            tokens[row] = tokens[row]._replace(top_logprobs=pairs)
        return tokens


def sample(
    kernels: Kernels[Any], logits: Tensor, draws: Sequence[tuple[SamplingParams, int]]
) -> Samples:
    """`draws` has each row's parameters and the position of the token that it samples."""
    settings = [
        (p.temperature, p.top_p, p.min_p, uniform(p.seed, position) if p.temperature else 0)
        for p, position in draws
    ]
    columns = np.array(settings, dtype=np.float32).T.copy()
    temperature, top_p, min_p, uniforms = uploaded(torch.from_numpy(columns), kernels.device)
    top_k = uploaded(torch.tensor([p.top_k for p, _ in draws], dtype=torch.int32), kernels.device)
    sampled = kernels.sample(logits, SamplingBatch(temperature, top_k, top_p, min_p, uniforms))

    top = {}
    for row, (params, _) in enumerate(draws):
        if params.top_logprobs:  # row by row, or the order of ties would depend on the batch
            best = logits[row].topk(min(params.top_logprobs, logits.shape[1]))
            top[row] = (best.indices, best.values.float() - sampled.log_totals[row])
    return Samples(sampled.tokens, sampled.logprobs, top)
