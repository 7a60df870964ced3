"""The program that `kvrelay.Engine` starts: `kvrelay serve`, with Python values for its flags."""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import typer

from kvrelay.cli import services
from kvrelay.cli.flags import with_flags
from kvrelay.config.settings import REPORT_VARIABLE
from kvrelay.errors import SetupError
from kvrelay.process.signals import die_with_parent


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    app = typer.Typer(add_completion=False)
    app.command()(with_flags(services.serve))
    serve = typer.main.get_command(app)
    options = {name: option for option in serve.params for name in option.opts}
    try:
        serve.main(list(_arguments(json.load(sys.stdin), options)), standalone_mode=False)
    except (SetupError, typer.BadParameter) as error:
        reason = error.format_message() if isinstance(error, typer.BadParameter) else str(error)
        os.write(int(os.environ[REPORT_VARIABLE]), reason.encode())
        sys.exit(1)


def _arguments(flags: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    for keyword, value in flags.items():
        name = "--" + keyword.replace("_", "-")
        option = options.get(name)
        if option is None:
            raise SetupError(f"There is no flag {name}: `kvrelay serve --help` lists them.")
        if value is None:
            continue
        if option.is_flag:
            if not isinstance(value, bool):
                raise SetupError(f"{name} takes True or False, not {value!r}.")
            if value:
                yield name
        elif option.multiple and isinstance(value, dict):
            yield from (f"{name}={key}={each}" for key, each in value.items())
        else:
            for each in value if option.multiple and isinstance(value, list) else [value]:
                yield f"{name}={each if isinstance(each, str) else json.dumps(each)}"


if __name__ == "__main__":
    main()
