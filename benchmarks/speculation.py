"""What a draft model gains through the whole cluster, from one stream to 32, beside llama.cpp.

Every server stays up, idle but for the one in use, so that each repeat measures them in turn.
"""

import argparse
import contextlib
import json
import shlex
import statistics
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.servers import Server, describe_machine, kvrelay_server, running, usable_cores
from kvrelay.config.settings import DEFAULT_MODEL

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_LLAMA_DRAFT_FLAGS = "--spec-type draft-simple --spec-draft-n-max 5"  # the best of those tried
_CHAT = [
    "Why is the sky blue, and why are sunsets red?",
    "Write a polite email asking my landlord to repair the heating.",
    "Give me a three-day plan for a first visit to Lisbon.",
    "What caused the First World War?",
    "How do vaccines work? Explain it to a twelve-year-old.",
    "Compare renting a home with buying one.",
    "Tell a short story about a lighthouse keeper's daughter.",
    "How should I prepare for a job interview?",
    "What is inflation, and how do central banks fight it?",
    "Give me a recipe for a vegetable curry.",
    "How can I train for my first ten-kilometre run?",
    "Summarize the plot of Hamlet.",
    "What are the arguments for and against nuclear power?",
    "How does a refrigerator work?",
    "Suggest five ways to learn Spanish as an adult.",
    "Why do we sleep?",
]
_CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript function that debounces another function.",
    "Write an SQL query for the five customers who spent most last year, and explain it.",
    "Implement an LRU cache in Python.",
    "Write a C function that reverses a linked list.",
    "Write a Bash script that renames every .jpeg file in a folder to .jpg.",
    "Write a Python script that counts the words in a text file.",
    "Implement binary search in Java.",
    "Write a Go HTTP server that returns the current time as JSON.",
    "Write a React component with a counter and two buttons.",
    "Write pytest tests for a function that parses ISO dates.",
    "Implement breadth-first search on a graph in Python.",
    "Write a Rust function that checks whether a number is prime.",
    "Write a Dockerfile for a Flask application.",
    "Use pandas to find each month's average in a CSV file of sales.",
    "Write a Python class for a bank account, with deposits and withdrawals.",
]
_MIXED = [prompt for pair in zip(_CHAT, _CODE, strict=True) for prompt in pair]


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[str]
    streams: int = 1
    temperature: float = 0
    new_tokens: int = 96


WORKLOADS = [
    Workload("chat, greedy", _CHAT[:3]),
    Workload("code, greedy", _CODE[:3]),
    Workload("chat, temperature 0.8", _CHAT[:3], temperature=0.8),
    Workload("code, temperature 0.8", _CODE[:3], temperature=0.8),
    *(Workload(f"{n} streams", _MIXED[:n], n, new_tokens=64) for n in (2, 4, 8, 16, 32)),
]


def measure(url: str, workload: Workload, repeat: int) -> tuple[float, list[str]]:
    """Tokens a second, prompts included, and the answers. No prompt is found in a cache."""

    def chat(prompt: str) -> Any:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": workload.new_tokens,
            "seed": repeat,
            "cache_salt": uuid.uuid4().hex,
            "cache_prompt": False,
            "temperature": workload.temperature,
            "top_p": 1,
            "top_k": 0,
            "min_p": 0,
        }
        request = urllib.request.Request(
            f"{url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)

    with ThreadPoolExecutor(workload.streams) as pool:
        started = time.perf_counter()
        replies = list(pool.map(chat, workload.prompts))
        seconds = time.perf_counter() - started
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / seconds, [reply["choices"][0]["message"]["content"] for reply in replies]


def row_of(name: str, urls: list[str], workload: Workload, repeats: int) -> list[str]:
    """`urls` are of a server with the draft model, and of one without."""
    pairs = [[measure(url, workload, repeat) for url in urls] for repeat in range(repeats)]
    rates = [[rate for rate, _ in pair] for pair in pairs]
    ratios = [drafting / plain for drafting, plain in rates]
    return [
        workload.name,
        name,
        *(f"{statistics.median(column):.1f}" for column in zip(*rates, strict=True)),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        "yes" if all(ours == theirs for (_, ours), (_, theirs) in pairs) else "no",
    ]


def servers_of(args: argparse.Namespace) -> dict[str, tuple[Server, Server]]:
    plain = ["--max-total-tokens=8192", *shlex.split(args.flags)]
    drafting = [*plain, "--speculative-algorithm=standalone"]
    drafting.append(f"--speculative-draft-model-path={args.draft_model}")
    servers = {"kvrelay": (kvrelay_server(args.model, drafting), kvrelay_server(args.model, plain))}
    if args.llama_server:
        threads = str(usable_cores())
        command = [str(args.llama_server), "-m", str(args.gguf), "--port", "{port}"]
        command += ["-t", threads, "-tb", threads, "-np", "1", "-c", "1024", "-fa", "on"]
        with_draft = [*command, "-md", str(args.draft_gguf), *shlex.split(args.llama_draft_flags)]
        servers["llama.cpp"] = Server("llama.cpp", with_draft), Server("llama.cpp", command)
    return servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=_TARGET)
    add("--draft-model", default=DEFAULT_MODEL)
    add("--flags", default="", help="for both of kvrelay's clusters")
    add("--only", default="", help="the workloads whose names contain this")
    add("--repeats", type=int, default=3)
    add("--llama-server", type=Path, help="llama.cpp's server program, run on one stream")
    add("--gguf", type=Path, help="the model for it")
    add("--draft-gguf", type=Path, help="and the draft model")
    add("--llama-draft-flags", default=_LLAMA_DRAFT_FLAGS, help="default: %(default)s")
    args = parser.parse_args()
    if args.llama_server and not (args.gguf and args.draft_gguf):
        parser.error("--llama-server needs --gguf and --draft-gguf.")

    caption = f"Medians of {args.repeats}, after a warm-up. {describe_machine()}."
    columns = ("", "", "tokens/s", "without", "ratio (lowest-highest)", "same answers")
    table = Table(*columns, box=box.SIMPLE_HEAD, caption=caption)
    with contextlib.ExitStack() as stack:
        urls = {
            name: [stack.enter_context(running(server)).url for server in pair]
            for name, pair in servers_of(args).items()
        }
        for url in (url for pair in urls.values() for url in pair):
            measure(url, Workload("warm-up", _MIXED[-1:], new_tokens=64), 0)
        for workload in (each for each in WORKLOADS if args.only in each.name):
            for name in urls if workload.streams == 1 else ["kvrelay"]:
                table.add_row(*row_of(name, urls[name], workload, args.repeats))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
