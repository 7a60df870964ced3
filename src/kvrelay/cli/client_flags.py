"""The flags of the commands that call a running server."""

import math
from typing import Annotated

import typer

from kvrelay.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:30000"

Url = Annotated[str, typer.Option(envvar="KVRELAY_URL", help="The server's HTTP address.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="KVRELAY_API_KEY", help="Sent as a bearer token.")
]
Model = Annotated[str | None, typer.Option(help="Default: the first model that the server lists.")]


def finite(param: typer.CallbackParam, value: float | None) -> float | None:
    """A flag's callback. JSON has no NaN: it would travel as null, and be ignored."""
    if value is not None and not math.isfinite(value):
        raise SetupError(f"{param.opts[0]} must be a finite number, not {value}.")
    return value


def positive(param: typer.CallbackParam, value: float | None) -> float | None:
    """A flag's callback."""
    if value is not None and not 0 < value < math.inf:
        raise SetupError(f"{param.opts[0]} must be a finite number above 0, not {value:g}.")
    return value
