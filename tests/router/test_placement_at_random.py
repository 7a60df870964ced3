"""Random histories of a fleet, beside a naive router that walks every page of every worker."""

import asyncio
import contextlib
import itertools
import random

import pytest

from kvrelay.cache.names import extend_names, root_name
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router import known_pages
from kvrelay_router.costs import longest_holder
from kvrelay_router.known_pages import KnownPages, PromptNames
from kvrelay_router.placement import Placement
from kvrelay_router.worker_link import WorkerLink

MODELS = [("a", 16), ("b", 16), ("c", 24), ("nameless", 0)]  # with their page sizes


class Worker:
    """A link, and the naive router's own books of the same worker."""

    def __init__(self, role, model, page_size):
        self.link = WorkerLink(role, "127.0.0.1:1", lambda: None)  # it connects only if followed
        self.model, self.page_size, self.turn = model, page_size, 0
        self.stored, self.sent = set(), []
        self.sequences = self.backlog = self.others_sequences = self.others_backlog = 0
        self.queue = None
        sizes = {"page_size": page_size, "pool_tokens": 4096, "context_length": 4096}
        self.link.description = pb.WorkerDescription(weights_id=model, model_id=model, **sizes)

    def names(self, tokens):
        names = []
        if self.page_size:
            extend_names(names, root_name(self.model, ""), tokens, self.page_size)
        return names

    def held(self, names, or_expected=True):
        has = self.stored.union(*self.sent) if or_expected else self.stored
        return self.page_size * len(list(itertools.takewhile(has.__contains__, names[self.model])))

    def load(self):
        waiting = 0 if self.queue is None else max(0, self.queue + self.sequences)
        sequences = self.sequences + self.others_sequences
        return (self.backlog + self.others_backlog) / 2 + 64 * sequences + 256 * waiting

    def report(self, status, stored=(), evicted=()):
        self.stored = self.stored.union(stored).difference(evicted)
        self.others_sequences = max(0, status.running + status.waiting - self.sequences)
        self.others_backlog = max(0, status.backlog_tokens - self.backlog)
        self.queue = status.waiting - self.sequences if status.waiting else None
        names = {"stored_names": b"".join(stored), "evicted_names": b"".join(evicted)}
        self.link._take(pb.WatchResponse(status=status, **names))

    def restart(self):
        self.link._forget_worker("killed")
        self.stored, self.sent = set(), []
        self.report(pb.WorkerStatus())

    @contextlib.contextmanager
    def running(self, tokens, backlog):
        sent, names = self.sent, self.names(tokens)
        sent.append(names)
        self.sequences, self.backlog = self.sequences + 1, self.backlog + backlog
        with self.link.running(prompt_of(tokens)), self.link.load.tokens(backlog):
            yield
        self.sequences, self.backlog = self.sequences - 1, self.backlog - backlog
        sent.remove(names)


def prompt_of(tokens):
    return PromptNames(tokens, "", "", b"")


def naive_cheapest(workers, names):
    by_load = sorted(workers, key=lambda worker: (worker.load(), worker.turn))
    held = {worker: worker.held(names) for worker in workers}
    best = max(by_load, key=held.get)
    pullable = best.held(names, or_expected=False)

    def cost(worker):
        pulled = max(0, pullable - held[worker])
        return held[best] - held[worker] - pulled + pulled / 4 + worker.load(), worker.turn

    return min(by_load, key=cost)


def naive_supply(workers, decode, miss, names):
    """As `--disaggregate always` has it."""
    peers = [worker for worker in workers if worker.model == decode.model and worker is not decode]
    held = {decode: miss.length - miss.missing}
    for peer in sorted(peers, key=lambda worker: worker.link.role):
        held[peer] = min(miss.length, peer.held(names, or_expected=False))
    usable = [peer for peer in peers if peer.link.role == "prefill"]
    prefill = naive_cheapest(usable, names) if usable else None
    holder = max(held, key=held.get)
    saved = held[holder] - (prefill.held(names) if prefill else held[decode])
    return prefill, holder if saved >= 16 else None


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.models = MODELS if seed % 3 == 0 else MODELS[:1]
        self.busiest = rng.choice([0, 1, 3, 12])  # the narrower the loads, the more ties
        self.trunk = rng.choices(range(1000), k=640)
        self.workers, self.requests = [], []
        self.placement, self.turns = Placement("always"), itertools.count(1)
        for _ in range(rng.choice([3, 12, 40, 150])):
            self.join()

    def tokens(self):
        """Part of a common text, and then one of a few endings."""
        rng = self.rng
        shared = rng.choice([32 * rng.randrange(21), rng.randrange(641)])
        return self.trunk[:shared] + [rng.randrange(2)] * rng.choice([2, 64, 200])

    def tell(self, worker, stored=(), evicted=()):
        """In no order, over several messages, between which the worker's prefixes have gaps."""
        rng = self.rng
        changes = [(name, True) for name in stored] + [(name, False) for name in evicted]
        rng.shuffle(changes)
        for message in (changes[::2], changes[1::2]):
            running, queued, waiting = (rng.randint(0, self.busiest) for _ in range(3))
            worker.report(
                pb.WorkerStatus(running=running, backlog_tokens=8 * queued, waiting=waiting // 11),
                [name for name, is_stored in message if is_stored],
                [name for name, is_stored in message if not is_stored],
            )
            if rng.random() < 0.1:
                self.check_that_gaps_hide_no_prefix()

    def join(self):
        role = self.rng.choice(["prefill", "decode"]) if self.workers else "decode"
        self.workers.append(worker := Worker(role, *self.rng.choice(self.models)))
        self.tell(worker, worker.names(self.tokens()))

    def leave(self):
        if len(self.workers) > 1:
            self.workers.pop(self.rng.randrange(1, len(self.workers)))

    def restart(self):
        worker = self.rng.choice(self.workers)
        worker.restart()
        snapshot = {name for _ in range(2) for name in worker.names(self.tokens())}
        self.tell(worker, sorted(snapshot))

    def store(self):
        worker = self.rng.choice(self.workers)
        self.tell(worker, worker.names(self.tokens()))

    def evict(self):
        """All but part of one sequence."""
        worker = self.rng.choice(self.workers)
        self.tell(worker, evicted=sorted(worker.stored.difference(worker.names(self.tokens()))))

    def end_request(self):
        if self.requests:
            self.requests.pop(self.rng.randrange(len(self.requests))).close()

    def new_prompt(self):
        tokens = self.tokens()
        each_model = {worker.model: worker for worker in self.workers}
        return tokens, {model: worker.names(tokens) for model, worker in each_model.items()}

    def place(self):
        rng, (tokens, names) = self.rng, self.new_prompt()
        prompt, links = prompt_of(tokens), [worker.link for worker in self.workers]
        decoders = [worker for worker in self.workers if worker.link.role == "decode"]
        decode = naive_cheapest(decoders, names)
        assert self.placement.decode_worker([x.link for x in decoders], prompt) is decode.link
        decode.turn = next(self.turns)
        self.requests.append(request := contextlib.ExitStack())
        request.enter_context(decode.running(tokens, rng.choice([0, 8, len(tokens)])))

        length = rng.choice([len(tokens) - 1, rng.randrange(1, len(tokens))])
        miss = pb.SequenceMiss(length=length, missing=rng.choice([length, rng.randint(0, length)]))
        prefill, holder = naive_supply(self.workers, decode, miss, names)
        ready = [link for link in links if link.role == "prefill"]
        supply = self.placement.supply(ready, links, decode.link, miss, prompt)
        assert supply == (prefill and prefill.link, holder and holder.link)
        if prefill:
            prefill.turn = next(self.turns)
            request.enter_context(prefill.running(tokens, len(tokens)))

    def check_that_gaps_hide_no_prefix(self):
        """A search may step over a gap, but never stops before one."""
        tokens, names = self.new_prompt()
        wanted, links = self.rng.randint(1, len(tokens)), [worker.link for worker in self.workers]
        _, found = longest_holder(links, prompt_of(tokens), wanted=wanted)
        assert wanted >= found >= min(wanted, max(worker.held(names) for worker in self.workers))
        assert Placement("auto").decode_worker(links, prompt_of(tokens)) in links
        for worker in self.workers:
            worker.link.load.last_chosen = worker.turn


@pytest.mark.parametrize("seed", range(30))
async def test_every_choice_is_that_of_a_naive_router(seed, monkeypatch):
    monkeypatch.setattr(known_pages, "_REPORT_SECONDS", 0)
    history = History(seed)
    events = {
        history.place: 8,
        history.end_request: 7,
        history.store: 2,
        history.evict: 3,
        history.restart: 1,
        history.join: 1,
        history.leave: 1,
    }
    for event in history.rng.choices(list(events), list(events.values()), k=200):
        event()
        for _ in range(2):  # the second turn of the loop comes after its timers
            await asyncio.sleep(0)
    while history.requests:
        history.end_request()


@pytest.mark.parametrize(
    "pages_held",
    [lambda n: n, lambda n: 255 - n, lambda n: min(n, 255 - n), lambda n: 2 * min(n, 100) + n // 4],
    ids=["rising", "falling", "peaked", "rising faster than the load, then slower"],
)
async def test_few_workers_are_searched_however_load_and_cache_go_together(pages_held, monkeypatch):
    tokens, workers = list(range(4800)), [Worker("decode", "a", 16) for _ in range(256)]
    names = workers[0].names(tokens)
    for number, worker in enumerate(workers):
        worker.report(pb.WorkerStatus(backlog_tokens=10 * number), names[: pages_held(number)])
    searched, leading = [], KnownPages.leading
    monkeypatch.setattr(
        KnownPages, "leading", lambda *args, **more: searched.append(1) or leading(*args, **more)
    )
    chosen = Placement("auto").decode_worker([x.link for x in workers], prompt_of(tokens))
    assert chosen is naive_cheapest(workers, {"a": names}).link
    assert len(searched) < 32
