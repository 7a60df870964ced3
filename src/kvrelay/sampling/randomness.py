"""Randomness with no state, so that any worker can draw any token of any sequence."""

_WORD = (1 << 64) - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def uniform(seed: int, position: int) -> float:
    """A float32 value in [0, 1): output `position` of SplitMix64, started from the mixed seed."""
    return (_mix(_mix(seed) + (position + 1) * _GOLDEN_GAMMA & _WORD) >> 40) / (1 << 24)


def _mix(word: int) -> int:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31
