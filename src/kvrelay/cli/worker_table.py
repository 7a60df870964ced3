"""`GET /workers` in the terminal."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import orjson
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.client.http import Endpoint, HttpSession, ServerError, first_call_failed

Reply = dict[str, Any]

_STATE_STYLES = {"ready": "green", "starting": "yellow", "draining": "yellow", "down": "red"}
_COUNTS = ("pid", "run", "wait", "in use", "cached", "quarantined", "pages")
# Left out, in this order, until the table fits the terminal.
_OPTIONAL_COLUMNS = ("pid", "address", "transport", "backend", "version")


async def show_workers(endpoint: Endpoint, as_json: bool, interval: float | None) -> None:
    """Show the workers once, or every `interval` seconds until interrupted."""
    console = Console(markup=False, highlight=False, emoji=False)
    async with HttpSession(endpoint) as connection:
        try:
            first = await _fetch(connection)
        except ServerError as error:
            raise first_call_failed(f"{endpoint.url}/workers", error) from None
        replies = _replies(connection, first, interval)
        if as_json:
            async for reply in replies:
                print(orjson.dumps(reply).decode(), flush=True)
        elif interval and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                async for reply in replies:
                    heading = Text(f"{endpoint.url} at {time.strftime('%X')}", style="dim")
                    live.update(Group(heading, _render(reply, console.width)), refresh=True)
        else:
            async for reply in replies:
                console.print(_render(reply, console.width))


async def _fetch(connection: HttpSession) -> Reply:
    reply = await connection.get("/workers")
    try:
        for worker in reply["workers"]:
            _cells(worker)
    except (LookupError, TypeError, ValueError):
        raise ServerError("the reply is not a kvrelay router's") from None
    return reply


async def _replies(
    connection: HttpSession, first: Reply, interval: float | None
) -> AsyncIterator[Reply]:
    yield first
    while interval:
        await asyncio.sleep(interval)
        try:
            yield await _fetch(connection)
        except ServerError as error:  # a watch outlasts a restart of the router
            yield {"error": {"message": str(error)}}


def _render(reply: Reply, width: int) -> RenderableType:
    if "workers" not in reply:
        return Text(f"{reply['error']['message']}; trying again", style="red")
    rows = [_cells(worker) for worker in reply["workers"]]
    if not rows:
        return Text("The router has no workers.")
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    if all(row["quarantined"] == "0" for row in rows):
        del widths["quarantined"]
    for name in _OPTIONAL_COLUMNS:
        if sum(widths.values()) + 2 * (len(widths) - 1) > width:
            del widths[name]

    table = Table(box=None, pad_edge=False)
    for name in widths:
        justify: Any = "right" if name in _COUNTS else "left"
        table.add_column(name, justify=justify, overflow="fold", no_wrap=name != "worker")
    for row in rows:
        styles = {"state": _STATE_STYLES.get(row["state"], "")}
        table.add_row(*(Text(row[name], style=styles.get(name, "")) for name in widths))
    # Below the table, since a sentence is too long for a column.
    reasons = [
        Text(f"{row['worker']}: {_printable(worker['reason'])}", style="yellow")
        for row, worker in zip(rows, reply["workers"], strict=True)
        if worker.get("reason")
    ]
    return Group(table, *_weights_lines(rows, reply["workers"]), *reasons)


def _weights_lines(rows: list[dict[str, str]], workers: list[dict[str, Any]]) -> list[Text]:
    """One for each set of weights, since a path is too long for a column."""
    workers_by_weights: defaultdict[str, list[str]] = defaultdict(list)
    for row, worker in zip(rows, workers, strict=True):
        if worker.get("weight_version"):  # a worker that was never reached has none
            revision = f"@{worker['revision']}" if worker.get("revision") else ""
            source = f"{worker.get('model_path') or '-'}{revision}, id {worker.get('weights_id')}"
            workers_by_weights[f"Weights {row['version']} ({_printable(source)})"].append(
                row["worker"]
            )
    return [
        Text(f"{weights}: {'every worker' if len(names) == len(rows) else ', '.join(names)}")
        for weights, names in workers_by_weights.items()
    ]


def _cells(worker: dict[str, Any]) -> dict[str, str]:
    pages = worker["pages"]
    cells = {
        "worker": worker["id"] or worker["address"],  # one never reached has no id
        "role": worker["role"],
        "state": worker["state"],
        "version": worker.get("weight_version"),
        "address": worker["address"],
        "pid": worker["pid"],
        "backend": worker["backend"],
        "transport": worker["transport"],
        "run": f"{worker['running']:d}",
        "wait": f"{worker['waiting']:d}",
        "in use": f"{pages['in_use']:d}",
        "cached": f"{pages['cached']:d}",
        "quarantined": f"{pages['quarantined']:d}",
        "pages": f"{pages['total']:d}",
    }
    return {name: _printable(cell or "-") for name, cell in cells.items()}


def _printable(value: object) -> str:
    return "".join(filter(str.isprintable, str(value)))
