"""Reads a checkpoint's JSON files, and checks the type of each field as it is asked for."""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kvrelay.errors import SetupError

Choice = TypeVar("Choice")


class ConfigFields:
    """The fields of config.json, or of an object in it at the dotted `path`.

    A null stands for the default, and a field with no default must be there. It records which
    fields were read, also through the views that `updated`, `with_defaults` and `renamed` return.
    """

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values = values
        self.path = path
        self.read: set[str] = set()
        self._spellings: dict[str, str] = {}

    def updated(self, changes: dict[str, Any]) -> "ConfigFields":
        view = copy.copy(self)
        view.values = self.values | changes
        return view

    def with_defaults(self, **defaults: Any) -> "ConfigFields":
        """For fields that are missing. A null is left as it is."""
        return self.updated(defaults | self.values)

    def renamed(self, **theirs: str) -> "ConfigFields":
        """Each of our fields takes the value of the family's own, if that has one."""
        self.skip(*theirs.values())
        given = {ours: self.values.get(name) for ours, name in theirs.items()}
        view = self.updated({ours: value for ours, value in given.items() if value is not None})
        view._spellings = self._spellings | theirs
        return view

    def skip(self, *names: str) -> None:
        """Mark these as read: they do not change the arithmetic."""
        self.read.update(names)

    def require(self, **values: Any) -> None:
        """For fields of which the decoder implements only one value."""
        for name, value in values.items():
            if (found := self.of_type(name, value)) != value:
                raise SetupError(
                    f"{name} in config.json is {found!r:.60}: only {value} is supported."
                )

    def unread(self) -> list[str]:
        return [name for name in self.values if name not in self.read]

    def size(self, name: str, default: int | None = None) -> int:
        return int(self._get(name, default, "a positive integer", _is_size))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._get(name, default, "a positive number", _is_number))

    def optional(self, name: str) -> float | None:
        """A number that a null or a zero turns off."""
        self.skip(name)
        return self.number(name) if self.values.get(name) else None

    def numbers(self, name: str) -> tuple[float, ...]:
        return tuple(map(float, self._get(name, None, "a list of positive numbers", _are_numbers)))

    def switch(self, name: str, default: bool = False) -> bool:
        return bool(self._get(name, default, "true or false", lambda value: type(value) is bool))

    def of_type(self, name: str, default: Any) -> Any:
        kind = type(default)
        return self._get(name, default, f"a {kind.__name__}", lambda value: type(value) is kind)

    def choice(self, name: str, *allowed: Choice, required: bool = False) -> Choice:
        """The first is the default. Strings match in any case."""
        self.skip(name)
        value = self.values.get(name)
        if value is None and not required:
            return allowed[0]
        lowered = value.lower() if isinstance(value, str) else value
        for each in allowed:
            if each == lowered and type(each) is type(lowered):
                return each
        raise self.unsupported(name, f"only {', '.join(map(repr, allowed))}")

    def within(self, name: str) -> "ConfigFields":
        """The fields of a nested object, which may be missing."""
        value, path = self.values.get(name), f"{self.path}{name:.40}"
        if not isinstance(value, dict | None):
            raise SetupError(f"{path} in config.json is {value!r:.60}: it must be an object.")
        return ConfigFields(value or {}, f"{path}.")

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.unsupported(name, "only checkpoints without it")

    def unsupported(self, name: str, supported: str) -> SetupError:
        value = self.values.get(name)
        return SetupError(f"{self.path}{name} {value!r:.60} is not supported, {supported}.")

    def window(self) -> int | None:
        """Here a null turns the window off, and only a missing field has the default."""
        if self.values.get("sliding_window", 0) is None:
            return None
        return self.size("sliding_window", 4096)

    def _get(self, name: str, default: Any, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        self.skip(name)
        value, name = self.values.get(name), self.path + self._spellings.get(name, name)
        if value is None and default is None:
            raise SetupError(f"config.json lacks {name}: restore the model's own file.")
        if value is not None and not is_valid(value):
            raise SetupError(f"{name} in config.json is {value!r:.60}: it must be {wanted}.")
        return default if value is None else value


def read_config(folder: Path, overrides: str | None = None) -> dict[str, Any]:
    """The fields of the JSON object `overrides` replace the file's, each as a whole."""
    try:
        changes = json.loads(overrides or "{}")
    except ValueError as error:
        raise SetupError(f"--json-model-override-args is not JSON ({error}).") from error
    if not isinstance(changes, dict):
        raise SetupError("--json-model-override-args must be a JSON object.")
    return {**read_json(folder / "config.json"), **changes}


def read_optional_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json(file) if file.is_file() else {}


def read_json(file: Path, kind: type = dict) -> Any:
    """The one reader of a checkpoint's JSON files. Given bytes, `json` skips a byte-order mark."""
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError as error:
        raise SetupError(f"{file} is missing: give the folder of a model.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{file} cannot be read ({error}): repair or download it.") from error
    if not isinstance(content, kind):
        name = "object" if kind is dict else "array"
        raise SetupError(f"{file} is not a JSON {name}: repair or download it.")
    return content


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _are_numbers(value: Any) -> bool:
    return type(value) is list and all(map(_is_number, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
