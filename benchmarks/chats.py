"""How much of their history interleaved chats reuse on 2 + 2 workers, under each routing policy.

A turn could reuse every full page of the turn before it, the reply included. Each chat has a salt
of its own, so a shared template counts for nothing.
"""

import argparse
import asyncio
import random
import statistics
from dataclasses import dataclass, field, replace

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.rig.asks import Answer, Api, Ask
from benchmarks.rig.caller import Caller, calling
from benchmarks.rig.deployment import Deployment, deployed, log_folder
from benchmarks.rig.prompts import token_ids, words
from benchmarks.servers import describe_machine
from kvrelay.config.settings import DEFAULT_MODEL, EngineSettings

_POLICIES = ("cache_aware", "round_robin")
_APIS: dict[Api, str] = {"generate": "token ids", "chat": "messages"}
_PAGE = EngineSettings.page_size
_QUESTION_TOKENS, _REPLY_TOKENS = (20, 120), (16, 48)
_THINKING_SECONDS = 0.5


@dataclass
class Tally:
    """In tokens."""

    reusable: int = 0
    reused: int = 0  # by the answers' `cached_tokens`
    new: int = 0  # what the workers must compute even if all that can be reused is
    first_token_seconds: list[float] = field(default_factory=list)  # of the later turns

    def add(self, answer: Answer, earlier: Answer | None) -> None:
        # The last token of a prompt runs as a decode row, and that of a reply never runs.
        history = earlier.prompt_tokens + len(earlier.choices[0].tokens) - 1 if earlier else 0
        reusable = history // _PAGE * _PAGE
        self.reusable += reusable
        self.reused += min(answer.cached_tokens, reusable)
        self.new += answer.prompt_tokens - 1 - reusable
        if earlier:
            self.first_token_seconds.append(answer.event_times[0] - answer.sent_at)


async def converse(caller: Caller, ask: Ask, turns: int, tally: Tally) -> None:
    generator, earlier = random.Random(ask.seed), None
    for _ in range(turns):
        await asyncio.sleep(generator.uniform(0, _THINKING_SECONDS))
        length = generator.randint(*_QUESTION_TOKENS)
        if ask.api == "chat":
            question = {"role": "user", "content": words(generator, length)}
            ask = replace(ask, messages=[*ask.messages, question])
        else:
            ask = replace(ask, tokens=ask.tokens + token_ids(generator, length))
        answer = await caller.ask(replace(ask, max_tokens=generator.randint(*_REPLY_TOKENS)))
        tally.add(answer, earlier)
        earlier, reply = answer, answer.choices[0]
        if ask.api == "chat":
            ask = replace(
                ask, messages=[*ask.messages, {"role": "assistant", "content": reply.text}]
            )
        else:
            ask = replace(ask, tokens=ask.tokens + reply.tokens)


async def measure(fleet: Deployment, chats: int, turns: int, table: Table) -> None:
    async def rows_so_far() -> int:
        await fleet.until_idle()
        return sum(row["prompt_rows"] for row in (await fleet.rows()).values())

    for api, sent_as in _APIS.items():
        for policy, router in zip(_POLICIES, fleet.routers, strict=True):
            before, tally = await rows_so_far(), Tally()
            async with calling(router) as caller, asyncio.TaskGroup() as group:
                for chat in range(chats):
                    salt = f"{api} {policy} {chat}"
                    ask = Ask(api, seed=chat, sampling={"temperature": 0.7}, salt=salt)
                    group.create_task(converse(caller, ask, turns, tally))
            rows = await rows_so_far() - before
            table.add_row(
                *(sent_as, policy, str(tally.reusable // _PAGE)),
                f"{tally.reused / tally.reusable:.1%}",
                f"{1 - (rows - tally.new) / tally.reusable:.1%}",
                "95%" if policy == "cache_aware" else "",
                f"{statistics.median(tally.first_token_seconds):.2f} s",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the workers.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--turns", type=int, default=5)
    args, flags = parser.parse_known_args()
    if args.chats < 1 or args.turns < 2:
        parser.error("There must be a chat, with at least two turns.")

    caption = f"{args.chats} chats at once, of {args.turns} turns. {describe_machine()}."
    columns = ("history as", "policy", "pages", "reused", "by rows run", "target", "first token")
    table = Table(*columns, box=box.SIMPLE_HEAD, caption=caption)
    routers = [[f"--routing-policy={policy}"] for policy in _POLICIES]
    with (
        log_folder() as logs,
        deployed(args.model, logs, ["--max-total-tokens=16384", *flags], routers) as fleet,
    ):
        asyncio.run(measure(fleet, args.chats, args.turns, table))
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
