"""Chooses each step's draft lengths: those that are expected to give the most tokens a second."""

from dataclasses import dataclass

import numpy as np

from kvrelay.speculative.step_times import StepTimes

_FIRST_RATE = 0.7
_MIN_WORKER_RATE = 0.05
# A sequence's rate is over its last several drafts, and starts from that of the worker's last many.
_SEQUENCE_DECAY, _WORKER_DECAY = 0.9, 0.995
_PRIOR_TOKENS = 4
_IDLE_DECAY = 0.98  # without drafts its own record fades, so that it gets another chance
_MIN_GAIN = 1.03  # a smaller one is within the noise, and a draft model may first have to catch up
_PROBE_PERIOD = 32  # one plan in so many is longer or shorter, to keep the measurements true


@dataclass(slots=True)
class Acceptance:
    """Draft tokens that followed only accepted ones, and those of them that were accepted too."""

    tried: float = 0.0
    accepted: float = 0.0

    def fade(self, decay: float) -> None:
        self.tried *= decay
        self.accepted *= decay

    def add(self, drafted: int, accepted: int, decay: float) -> None:
        self.fade(decay)
        self.tried += min(drafted, accepted + 1)
        self.accepted += accepted

    def rate(self, prior: float) -> float:
        return (self.accepted + prior * _PRIOR_TOKENS) / (self.tried + _PRIOR_TOKENS)


class DraftLengths:
    """With an acceptance rate r, a draft's token n is worth r ** n tokens. It costs a row, and may
    cost a pass of the proposer. Tokens are taken in order of worth for as long as that pays, so a
    worker whose steps are bound by compute drafts nothing."""

    def __init__(self, repeats_rows: bool) -> None:
        """With `repeats_rows`, an accepted token runs again in the next step."""
        self.verify_times = StepTimes()
        self.draft_times = StepTimes()  # of one pass
        self._repeats_rows = repeats_rows
        self._overall = Acceptance()
        self._plans = 0

    def record(self, own: Acceptance, drafted: int, accepted: int) -> None:
        own.add(drafted, accepted, _SEQUENCE_DECAY)
        self._overall.add(drafted, accepted, _WORKER_DECAY)

    def choose(
        self, records: list[Acceptance], limits: list[int], budget: int, rows: int
    ) -> list[int]:
        """A length for each sequence. Each of the step's `rows` is worth one token."""
        if budget <= 0 or not any(limits):
            return [0] * len(limits)
        prior = max(_MIN_WORKER_RATE, self._overall.rate(_FIRST_RATE))
        owners, earlier = np.nonzero(np.arange(max(limits)) < np.array(limits)[:, None])
        worth = np.array([each.rate(prior) for each in records])[owners] ** (earlier + 1)
        order = np.argsort(-worth, kind="stable")
        owners, depths = owners[order], earlier[order] + 1

        count, deepest = self._best_plan(worth[order], depths, budget, rows)
        taken = owners[np.argsort(depths > deepest, kind="stable")][
            : min(budget, self._probed(count))
        ]
        lengths: list[int] = np.bincount(taken, minlength=len(limits)).tolist()
        for record, length in zip(records, lengths, strict=True):
            if not length:
                record.fade(_IDLE_DECAY)
        return lengths

    def _best_plan(
        self, worth: np.ndarray, depths: np.ndarray, budget: int, rows: int
    ) -> tuple[int, int]:
        """How many of these tokens to take, in their order, and past what depth to skip them."""
        verify_seconds, pass_seconds = self.verify_times.curve(), self.draft_times.curve()
        if not verify_seconds:
            return 0, 0
        # A plan for each number of passes, and for each token as the last that is taken.
        passes = np.arange(1 if pass_seconds else depths.max(), depths.max() + 1)[:, None]
        is_taken = depths <= passes
        counts, gains = is_taken.cumsum(axis=1), (worth * is_taken).cumsum(axis=1)
        seconds = verify_seconds(rows + counts + gains * self._repeats_rows)
        if pass_seconds:
            seconds += passes * pass_seconds(counts / passes)
        speeds = (rows + gains) / seconds * (counts <= budget)
        best = np.unravel_index(speeds.argmax(), speeds.shape)
        if speeds[best] <= _MIN_GAIN * rows / verify_seconds(np.array([rows], float))[0]:
            return 0, 0
        return int(counts[best]), int(passes[best[0], 0])

    def _probed(self, count: int) -> int:
        self._plans += 1
        turn, remainder = divmod(self._plans, _PROBE_PERIOD)
        if remainder:
            return count
        change = max(1, count // 3)
        return count - change if turn % 2 and count else count + change
