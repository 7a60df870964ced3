"""Randomness with no state, so that any worker can draw any token of any sequence."""

from collections.abc import Sequence

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def uniforms(seeds: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """float32 values in [0, 1): output `position` of SplitMix64, started from the mixed seed."""
    steps = (np.array(positions, dtype=np.uint64) + 1) * _GOLDEN_GAMMA
    top_bits = _mix(_mix(np.array(seeds, dtype=np.uint64)) + steps) >> 40
    return np.asarray(top_bits / (1 << 24), dtype=np.float32)


def _mix(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> 31)
