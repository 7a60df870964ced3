"""Turns the groups of `kvrelay.config.settings` into a command's flags."""

import dataclasses
import inspect
import math
import os
import typing
from collections.abc import Callable, Iterator
from typing import Any

import typer

from kvrelay.config.settings import flag_name, variable_name
from kvrelay.errors import SetupError


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function whose parameters are groups of settings in one that typer can read."""
    groups = typing.get_type_hints(command)
    del groups["return"]

    def run(**flags: Any) -> None:
        command(**{name: _build_group(group, flags) for name, group in groups.items()})

    parameters = [parameter for group in groups.values() for parameter in _parameters(group)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def _build_group(group: Any, flags: dict[str, Any]) -> Any:
    for field in dataclasses.fields(group):
        # An empty variable counts as unset, but an empty secret must not turn authentication off.
        variable = variable_name(field)
        if field.metadata["secret"] and not flags[field.name] and variable in os.environ:
            raise SetupError(f"{variable} is empty: give it a value, or unset it.")
    return group(**{field.name: flags[field.name] for field in dataclasses.fields(group)})


def _parameters(group: Any) -> Iterator[inspect.Parameter]:
    for field in dataclasses.fields(group):
        details = field.metadata
        # In the help text, since typer's own column of choices would crowd out the flags' names.
        choices = ", ".join(_choices(field.type))
        option = typer.Option(
            field.default,
            flag_name(field),
            *filter(None, [details["alias"]]),
            envvar=variable_name(field),
            show_envvar=False,
            show_default=field.default not in (None, ""),
            help=f"{details['help']} One of {choices}." if choices else details["help"],
            metavar="NAME" if choices else "N" if details["low"] is not None else None,
            min=details["low"],
            max=details["high"],
            case_sensitive=False,
            callback=_refuse_nan,
            rich_help_panel=group.__doc__,
        )
        kind = inspect.Parameter.KEYWORD_ONLY
        yield inspect.Parameter(field.name, kind, default=option, annotation=field.type)


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _refuse_nan(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value
