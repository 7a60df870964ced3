"""`kvrelay check`: its flags. Like a service, it is a program of its own: `models/check.py`."""

import os
import sys
from typing import Annotated

import typer

from kvrelay.config.settings import ModelSettings, environment_with

_AS_FOR_SERVE = "As for `kvrelay serve`."


def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    revision: Annotated[str | None, typer.Option(help=_AS_FOR_SERVE)] = None,
    json_model_override_args: Annotated[str | None, typer.Option(help=_AS_FOR_SERVE)] = None,
    language_model_only: Annotated[
        bool, typer.Option("--language-model-only", help=_AS_FOR_SERVE)
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tell from its config files whether a model can be served, and how much memory it needs."""
    settings = ModelSettings(
        model,
        revision,
        json_model_override_args=json_model_override_args,
        language_model_only=language_model_only,
    )
    command = [sys.executable, "-P", "-m", "kvrelay.models.check", *["--json"] * as_json]
    os.execve(command[0], command, environment_with(settings))
