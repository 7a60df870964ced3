"""`kvrelay status`: its flags. The work is in `worker_table`."""

from typing import Annotated

import typer

from kvrelay.cli.client_flags import DEFAULT_URL, ApiKey, TlsCa, TlsCert, TlsKey, Url, number


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    interval: Annotated[float, number("Seconds between the updates of --watch.", 0.01)] = 1.0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the reply of GET /workers on one line.")
    ] = False,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Show the workers: their state, weights, load and KV pages."""
    import asyncio
    import contextlib

    from kvrelay.cli.worker_table import show_workers
    from kvrelay.client.http import Endpoint

    endpoint = Endpoint(url, api_key, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
    with contextlib.suppress(KeyboardInterrupt):  # the way to end --watch
        asyncio.run(show_workers(endpoint, as_json, interval if watch else None))
