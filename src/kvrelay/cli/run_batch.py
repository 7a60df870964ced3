"""`kvrelay run-batch`: its flags, and its own cluster. The work is in `client.batch_job`."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.client_flags import ApiKey, TlsCa, TlsCert, TlsKey, number
from kvrelay.errors import SetupError

if TYPE_CHECKING:
    from kvrelay.client.http import Endpoint

# Typer leaves the arguments that it does not know in `context.args`: they are `serve`'s.
TAKES_SERVE_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def run_batch(
    context: typer.Context,
    input_file: Annotated[
        Path, typer.Option("-i", "--input-file", help="OpenAI's batch lines, as JSONL.")
    ],
    output_file: Annotated[
        Path, typer.Option("-o", "--output-file", help="The results. If it exists, resume it.")
    ],
    url: Annotated[
        str | None,
        typer.Option(envvar="KVRELAY_URL", help="A running server. Default: start a cluster."),
    ] = None,
    concurrency: Annotated[int, number("Maximum requests in flight.", 1, 1000)] = 128,
    timeout: Annotated[float, number("Seconds after which a request has failed.", 0.001)] = 3600.0,
    retry_timeout: Annotated[
        float, number("Seconds to wait for a server that is down, before stopping.", 0)
    ] = 60.0,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="Drop the output's errors, and run their lines again."),
    ] = False,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run a file of requests, on --url or on a cluster that takes the flags of `kvrelay serve`."""
    from kvrelay.client.batch_job.job import run_job
    from kvrelay.client.http import Endpoint

    flags = _serve_flags(context)
    if flags and _was_typed(context, "url"):
        names = ", ".join("--" + name.replace("_", "-") for name in flags)
        raise SetupError(f"--url names a running server, which cannot take {names}.")
    server: contextlib.AbstractContextManager[Endpoint]
    if url and not flags:
        server = contextlib.nullcontext(Endpoint(url, api_key, timeout, tls_ca, tls_cert, tls_key))
    else:
        server = _own_cluster(flags, timeout)
    try:
        run_job(
            input_file,
            output_file,
            server,
            concurrency=concurrency,
            retry_seconds=retry_timeout,
            retry_failed=retry_failed,
        )
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def _serve_flags(context: Any) -> dict[str, Any]:
    """Those that were given. The cluster reads the environment itself."""
    if not context.args:
        return {}
    root = context.find_root()
    serve = root.command.commands["serve"].make_context("serve", list(context.args), root)
    return {name: value for name, value in serve.params.items() if _was_typed(serve, name)}


def _was_typed(context: Any, name: str) -> bool:
    return bool(context.get_parameter_source(name).name == "COMMANDLINE")


@contextlib.contextmanager
def _own_cluster(flags: dict[str, Any], timeout: float) -> Iterator["Endpoint"]:
    from kvrelay.client.engine import Engine
    from kvrelay.client.http import Endpoint

    key = secrets.token_urlsafe(32)  # the cluster is for this run, not for the machine's users
    if "tls_cert" in flags or os.environ.get("KVRELAY_TLS_CERT"):
        flags = flags | {"tls_internal_only": True}  # the certificate need not name loopback
    typer.echo("Starting a cluster.", err=True)
    flags = flags | {"api_key": key}
    with Engine(**flags) as engine:
        yield Endpoint(engine.url, key, timeout)
