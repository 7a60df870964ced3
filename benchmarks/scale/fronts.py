"""The router's CPU time for a token through Responses and Messages, as a ratio to chat's."""

from operator import truediv
from statistics import median

from benchmarks.scale.relay import Row, measure_one, started

TARGET_RATIO = 1.3
APIS = ("chat", "responses", "messages")


async def measure(streams: int, step_seconds: float, tokens: int, rounds: int) -> dict[str, Row]:
    """The APIs take turns, and each is compared with the chat of its own round."""
    rows: dict[str, list[Row]] = {api: [] for api in APIS}
    async with started(streams) as rig:
        for api in APIS:
            await measure_one(rig, api, min(streams, 16), 0, 64)  # fills the caches of spellings
        for _ in range(rounds):
            for api in APIS:
                rows[api].append(await measure_one(rig, api, streams, step_seconds, tokens))
    costs = {api: [1e6 / row["tokens_per_cpu_second"] for row in rows[api]] for api in APIS}
    figures = {}
    for api in APIS:
        ratios = list(map(truediv, costs[api], costs["chat"]))
        figures[api] = {
            "us_per_token": median(costs[api]),
            "ratio_to_chat": median(ratios),
            "lowest_ratio": min(ratios),
            "highest_ratio": max(ratios),
            **{
                key: median(row[key] for row in rows[api])
                for key in ("tokens_per_message", "ms_to_open_a_stream")
            },
        }
    return figures
