"""Finds the field that an unknown name was meant to be, as `temprature` is `temperature`."""

from collections.abc import Iterable

_SHORTEST = 4  # shorter names, such as `id` and `rid`, are all close to each other
_LONGEST = 48


class NearMisses:
    """Two names are near if they are equal once each has lost a letter, whatever their case,
    dashes and underscores. Unlike a distance, that costs no more where there are many fields."""

    def __init__(self, names: Iterable[str]) -> None:
        self._meant = {variant: name for name in names for variant in _shortened(name)}
        self._meant |= {_plain(name): name for name in self._meant.values()}

    def meant_by(self, name: str) -> str | None:
        return next(filter(None, map(self._meant.get, _shortened(name))), None)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _shortened(name: str) -> list[str]:
    if len(name) > _LONGEST or len(plain := _plain(name)) < _SHORTEST:
        return []
    return [plain, *(plain[:at] + plain[at + 1 :] for at in range(len(plain)))]
