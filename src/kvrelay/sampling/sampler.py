"""Takes a token, and its logprobs, from each row of logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.devices import downloaded, uploaded
from kvrelay.kernels.interface import Kernels, Sampled, SamplingBatch
from kvrelay.sampling.draws import Draw
from kvrelay.sampling.params import Logprobs, SampledToken, SamplingParams
from kvrelay.sampling.randomness import uniforms
from kvrelay.sampling.shaping import Shaper, shape

LastTokens = Callable[[], Sequence[SampledToken]]  # of the step before; may wait for them
Others = dict[int, tuple[Tensor, Tensor]]  # for the rows that asked: ids, and their logprobs

_GREEDY = Draw(SamplingParams(1), 0)  # the cheapest way to a row's total


@dataclass(frozen=True, slots=True)
class Samples:
    """On the device at first, where the next step can take `tokens` from."""

    tokens: Tensor
    logprobs: Tensor
    top: Others
    asked: Others

    def downloaded(self) -> "Samples":
        top, asked = (
            {row: (downloaded(ids), downloaded(values)) for row, (ids, values) in others.items()}
            for others in (self.top, self.asked)
        )
        return Samples(downloaded(self.tokens), downloaded(self.logprobs), top, asked)

    def to_list(self) -> list[SampledToken]:
        tokens = list(map(SampledToken, self.tokens.tolist(), self.logprobs.tolist()))
        for row, top in self.top.items():
            tokens[row] = tokens[row]._replace(top_logprobs=_pairs(*top))
        for row, asked in self.asked.items():
            tokens[row] = tokens[row]._replace(asked_logprobs=_pairs(*asked))
        return tokens


def sample(
    kernels: Kernels[Any], logits: Tensor, draws: Sequence[Draw], last: LastTokens = tuple
) -> Samples:
    """Only a draw with a shaper waits for `last`, and by then its forward pass has been queued."""
    given, shapers = _decide(draws, last)
    free = [_GREEDY if row in given or row in shapers else draw for row, draw in enumerate(draws)]
    tokens, logprobs, log_totals = _draw(kernels, logits, free)

    def indices(values: Any) -> Tensor:
        return uploaded(torch.tensor(list(values), dtype=torch.int64), kernels.device)

    if given:
        tokens[indices(given)] = indices(given.values()).int()
    if shapers:
        rows = indices(shapers)
        shaped = logits.index_select(0, rows).float()  # a copy: logprobs are of the model's own
        shape(kernels, shaped, list(shapers.values()))
        drawn = _draw(kernels, shaped, [draws[row] for row in shapers])
        tokens[rows] = drawn.tokens
        log_totals[rows] += drawn.logprobs * 0  # NaN where nothing was left to draw
    if given or shapers:
        logprobs = logits.gather(1, tokens[:, None].long())[:, 0].float() - log_totals

    top, asked = {}, {}
    for row, draw in enumerate(draws):
        if count := draw.sampling.top_logprobs:  # row by row, or ties would order by the batch
            best = logits[row].topk(min(count, logits.shape[1]))
            top[row] = (best.indices, best.values.float() - log_totals[row])
        if draw.sampling.logprob_token_ids:
            ids = indices(draw.sampling.logprob_token_ids)
            asked[row] = (ids, logits[row, ids].float() - log_totals[row])
    return Samples(tokens, logprobs, top, asked)


def _decide(draws: Sequence[Draw], last: LastTokens) -> tuple[dict[int, int], dict[int, Shaper]]:
    """The rows whose token is already settled, and those whose logits need shaping."""
    given, shapers = {}, {}
    for row, draw in enumerate(draws):
        token = draw.given
        if isinstance(shaper := draw.shaper, Shaper):
            newest = None if draw.follows is None else partial(_token_id, last, draw.follows)
            shaper.catch_up(draw.position, newest)
            if (token := shaper.forced(draw.position)) is None:
                shapers[row] = shaper
        if token is not None:
            given[row] = token
    return given, shapers


def _token_id(last: LastTokens, index: int) -> int:
    return last()[index].id


def _draw(kernels: Kernels[Any], logits: Tensor, draws: Sequence[Draw]) -> Sampled:
    params = [draw.sampling for draw in draws]
    columns = np.zeros((4, len(draws)), dtype=np.float32)
    columns[0] = [each.temperature for each in params]
    columns[1] = [each.top_p for each in params]
    if columns[0].any():
        columns[2] = [each.min_p for each in params]
        columns[3] = uniforms([each.seed for each in params], [draw.position for draw in draws])
    counts = np.array([each.top_k for each in params], dtype=np.int32)
    temperature, top_p, min_p, uniform = uploaded(torch.from_numpy(columns), kernels.device)
    top_k = uploaded(torch.from_numpy(counts), kernels.device)
    return kernels.sample(logits, SamplingBatch(temperature, top_k, top_p, min_p, uniform))


def _pairs(ids: Tensor, logprobs: Tensor) -> Logprobs:
    return tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))
