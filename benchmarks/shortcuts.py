"""What jump-forward and n-gram speculation gain, and what grammar masks cost.

Three clusters stay up, idle but for the one in use, so that each repeat measures them in turn.
"""

import argparse
import contextlib
import json
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.servers import describe_machine, kvrelay_server, running
from kvrelay.config.settings import DEFAULT_MODEL

_FIELDS = [
    "customer_has_accepted_the_terms_of_service",
    "shipping_address_matches_the_billing_address",
    "payment_was_confirmed_by_the_card_issuer",
    "order_contains_fragile_or_perishable_items",
    "delivery_requires_the_signature_of_an_adult",
    "invoice_should_be_sent_by_electronic_mail",
]
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "boolean"} for name in _FIELDS},
    "required": _FIELDS,
    "additionalProperties": False,
}
_CODE = '''def load_orders(path):
    """Read one order from each line of the file, and skip the empty ones."""
    orders = []
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            name, quantity, price = line.split(",")
            orders.append({"line": number, "name": name, "total": int(quantity) * float(price)})
    return orders
'''
# The answer is begun for it, or so small a model may talk about the code instead of copying it.
_EDIT = (
    f"<|im_start|>user\nRename `orders` to `rows` in this code:\n```python\n{_CODE}```<|im_end|>\n"
    "<|im_start|>assistant\n```python\ndef load_rows(path):"
)
_STORY = "Here is the story of how a lighthouse keeper's daughter came to teach mathematics.\n"
# Nearly any text matches and nothing is forced, so every token pays for a mask and gains nothing.
_ANY_TEXT = r"[^\x00-\x08]{100000}"
_STREAMS = 16


@dataclass(frozen=True)
class Contest:
    name: str
    target: str
    ours: Callable[[], float]  # tokens a second, with the feature
    baseline: Callable[[], float]


def tokens_per_second(url: str, prompt: str, streams: int = 1, **sampling: Any) -> float:
    def generate(seed: int) -> int:
        parameters = {"temperature": 0, "sampling_seed": seed, **sampling}
        body = json.dumps({"text": prompt, "sampling_params": parameters}).encode()
        with urllib.request.urlopen(f"{url}/generate", body, timeout=600) as response:
            return int(json.load(response)["meta_info"]["completion_tokens"])

    with ThreadPoolExecutor(streams) as pool:
        started = time.perf_counter()
        return sum(pool.map(generate, range(streams))) / (time.perf_counter() - started)


def contests(default: str, no_jumps: str, speculating: str) -> list[Contest]:
    def load(url: str, prompt: str, **options: Any) -> Callable[[], float]:
        return lambda: tokens_per_second(url, prompt, **options)

    form: dict[str, Any] = {"json_schema": json.dumps(_SCHEMA), "max_new_tokens": 300}
    copy: dict[str, Any] = {"max_new_tokens": 90, "ignore_eos": True}
    free: dict[str, Any] = {"max_new_tokens": 128, "ignore_eos": True, "temperature": 0.8}
    many = free | {"streams": _STREAMS, "max_new_tokens": 64}
    order = "Describe the order as JSON.\n"
    return [
        Contest(
            "jump-forward, key-heavy schema",
            "at least 1.8",
            load(default, order, **form),
            load(no_jumps, order, **form),
        ),
        Contest(
            "n-gram, copy and edit",
            "at least 1.5",
            load(speculating, _EDIT, **copy),
            load(default, _EDIT, **copy),
        ),
        Contest(
            "n-gram, free text",
            "above 0.95",
            load(speculating, _STORY, **free),
            load(default, _STORY, **free),
        ),
        Contest(
            f"grammar masks, {_STREAMS} streams",
            "above 0.9",
            load(default, _STORY, regex=_ANY_TEXT, **many),
            load(default, _STORY, **many),
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    caption = f"Medians of {args.repeats}, after a warm-up. {describe_machine()}."
    columns = ("", "tokens/s", "without", "ratio (lowest-highest)", "target")
    table = Table(*columns, box=box.SIMPLE_HEAD, caption=caption)
    with contextlib.ExitStack() as stack:
        urls = [
            stack.enter_context(running(kvrelay_server(args.model, flags))).url
            for flags in ([], ["--disable-jump-forward"], ["--speculative-algorithm=ngram"])
        ]
        for contest in contests(*urls):
            _, *pairs = [(contest.ours(), contest.baseline()) for _ in range(args.repeats + 1)]
            ratios = [ours / baseline for ours, baseline in pairs]
            rates = (f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True))
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            table.add_row(contest.name, *rates, spread, contest.target)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
