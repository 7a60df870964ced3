"""Promise 3, under random arrivals, aborts, evictions, pulls that fail and bytes that come late.

The pool is simulated: a slot holds a hash of the salt and of every token up to its own. A step
checks what it reads, and writes only when it completes. A copy to or from the host tier does both
only when it completes, so a page or a slot that was reused too soon carries the wrong KV.
"""

import random
from collections import Counter, deque

import pytest

from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kv_cache.host_tier import HostTier
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Kind, Phase, Sequence

VOCAB = 3  # so that generated pages often collide too


def kv_of(root, tokens):
    state, states = hash(int(root)), []
    for token in tokens:
        states.append(state := hash((state, token)))
    return states


def next_token(kv):
    return kv % VOCAB


def undisturbed_answer(root, prompt, sampling):
    tokens = list(prompt)
    for _ in range(sampling.max_new_tokens):
        tokens.append(next_token(kv_of(root, tokens)[-1]))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens


class Guesser:
    """Mostly right, so that drafts are accepted whole, in part and not at all."""

    def __init__(self, answer, rng):
        self.answer, self.random = answer, rng

    def propose(self, tokens, limit):
        draft = self.answer[len(tokens) :][: min(limit, self.random.randint(0, 6))]
        return [token if self.random.random() < 0.8 else VOCAB - 1 - token for token in draft]


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.size = rng.choice([1, 2, 4])
        self.cache = PageCache(rng.randint(40, 90) // self.size)
        chunk = rng.randint(1, 20)
        config = SchedulerConfig(
            self.size,
            max_running=rng.randint(1, 8),
            chunk_rows=chunk,
            mixed_chunk_rows=rng.randint(1, chunk),
            policy=rng.choice(["fcfs", "lpm"]),
            reuse_prefixes=rng.random() < 0.85,
        )
        self.scheduler = Scheduler(config, self.cache)
        self.scheduler.on_retract = self.retracted
        self.host = None
        if config.reuse_prefixes and rng.random() < 0.6:
            self.host = HostTier(self.cache, rng.choice([1, 8, 40, 200]), rng.randint(1, 6))
            self.scheduler.kv_manager.host = self.host
        self.host_slots = {}
        self.copies = []
        self.priorities = rng.choice([[0], [-1, 0, 0, 3]])
        self.admitted = set()
        self.history = []  # earlier sequences, for pins and later turns
        self.is_admitting = False
        self.depth = rng.choice([1, 2])
        self.stems = [[rng.randrange(VOCAB) for _ in range(16)] for _ in range(3)]
        self.slots = {}
        self.steps = deque()
        self.last_draws = []
        self.reads = []  # (sequence, pages, length); the sequence is None once abandoned
        self.sequences = []
        self.expected = {}
        self.speculates = rng.random() < 0.4
        self.unscored = {}
        self.parents = {}
        self.seen = Counter()

    def pick(self, *phases):
        found = [each for each in self.sequences if each.phase in phases]
        return self.random.choice(found) if found else None

    def arrive(self):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randint(0, 16)]
        prompt += [rng.randrange(VOCAB) for _ in range(rng.randint(1, 4))]
        stops = frozenset([0] if rng.random() < 0.3 else [])
        sampling = SamplingParams(rng.randint(1, 18), stop_token_ids=stops)
        root = rng.choice([b"1", b"1", b"2"])
        if self.history and rng.random() < 0.3:
            earlier = rng.choice(self.history)
            root, prompt = earlier.root, earlier.tokens[:20]
        if rng.random() < 0.15:
            sequence = Sequence(Kind.PREFILL, prompt, root=root)
            if rng.random() < 0.3:
                sequence.pull_threshold = 1
            elif len(prompt) > 1 and rng.random() < 0.7:
                sequence.kind, sequence.next_to_score = Kind.SCORE, rng.randrange(1, len(prompt))
                self.unscored[sequence] = list(range(sequence.next_to_score, len(prompt)))
        else:
            sequence = Sequence(Kind.GENERATE, prompt, sampling, root=root)
            sequence.pull_threshold = rng.choice([None, 1, 6])
            self.expected[sequence] = undisturbed_answer(root, prompt, sampling)
            if self.speculates and rng.random() < 0.7:
                sequence.drafter = Guesser(self.expected[sequence], rng)
        sequence.priority, sequence.is_resumed = rng.choice(self.priorities), rng.random() < 0.1
        sequence.batch_id = len(self.history) % 3
        self.history.append(sequence)
        self.sequences.append(sequence)
        self.scheduler.submit(sequence)

    def pin(self):
        if not self.history:
            return
        earlier = self.random.choice(self.history)
        hashes = earlier.page_hashes[: self.cache.directory.leading(earlier.page_hashes)]
        if not hashes:
            return
        tokens = earlier.tokens[: len(hashes) * self.size]
        pin = Sequence(Kind.CACHE_PIN, tokens, root=earlier.root)
        is_in_pool = len(self.cache.match(hashes)) == len(hashes)
        self.sequences.append(pin)
        self.scheduler.submit(pin)
        if is_in_pool and len(self.scheduler.waiting.cache_pins) == 1:
            assert pin in self.admit()
            assert pin.num_computed == len(tokens)
        self.seen["pin" if is_in_pool else "pin from host"] += 1

    def retracted(self, sequence):
        self.abandon_read(sequence)
        self.admitted.discard(sequence)
        others = self.scheduler.active
        if self.is_admitting:
            assert sequence.kind is Kind.GENERATE
            assert sequence.precedence < self.scheduler.waiting.highest_precedence
            self.seen["preemption"] += 1
        elif sequence.kind is Kind.CACHE_PIN:
            self.scheduler.end(sequence)
            self.seen["pin retracted"] += 1
        else:
            assert all(
                sequence.precedence <= each.precedence and each.kind is not Kind.CACHE_PIN
                for each in others
            )

    def flush(self):
        self.seen["flush while copying"] += bool(self.copies)
        self.scheduler.drop_cache()
        assert self.scheduler.host_pages == self.cache.counts().cached == 0

    def abort(self):
        if sequence := self.pick(Phase.WAITING, Phase.PULLING, Phase.RUNNING):
            is_restoring = sequence in self.scheduler.kv_manager.restoring
            self.seen[f"abort {'restoring' if is_restoring else sequence.phase.name}"] += 1
            self.abandon_read(sequence)
            self.scheduler.end(sequence)

    def admit(self):
        self.is_admitting = True
        admitted = self.scheduler.admit()
        self.copies += self.host.take_copies() if self.host else []
        self.is_admitting = False
        assert self.admitted.isdisjoint(admitted)
        self.admitted.update(admitted)
        return admitted

    def launch(self):
        self.admit()
        if len(self.steps) < self.depth and (step := self.scheduler.schedule()):
            assert len(step.sequences) <= self.scheduler.config.max_running
            self.steps.append(step)

    def end_copy(self):
        if not self.copies:
            return
        copy = self.copies.pop(self.random.randrange(len(self.copies)))
        for page, slot in zip(copy.pages, copy.slots, strict=True):
            places = range(page * self.size, (page + 1) * self.size)
            if copy.to_host:
                self.host_slots[slot] = [self.slots[place] for place in places]
            else:
                self.slots.update(zip(places, self.host_slots[slot], strict=True))
        self.host.finish(copy)
        self.seen["save" if copy.to_host else "restore"] += 1

    def complete(self):
        if not self.steps:
            return
        step, outputs = self.steps.popleft(), []
        for index, sequence in enumerate(step.sequences):
            table = step.pages[step.page_starts[index] : step.page_starts[index + 1]]
            rows = range(step.row_starts[index], step.row_starts[index + 1])
            tokens = sequence.tokens[: step.positions[rows[0]]]
            tokens += [t if (t := step.tokens[row]) >= 0 else self.last_draws[~t] for row in rows]
            kv = kv_of(sequence.root, tokens)
            for row in rows:
                self.slots[step.slots[row]] = kv[step.positions[row]]
                outputs.append(next_token(kv[step.positions[row]]))
            assert len(table) == -(-len(tokens) // self.size)
            assert self.contents(table, step.kv_lengths[index]) == kv
        draws = [outputs[row] for row in step.draw_rows]
        self.last_draws = draws or self.last_draws
        config = self.scheduler.config
        assert len(draws) <= config.max_running + config.mixed_chunk_rows
        assert len(step.tokens) <= config.max_running + config.chunk_rows
        taken = self.scheduler.commit(step, draws)
        for number, sequence in enumerate(step.sequences):
            for index in range(step.draw_starts[number], step.draw_starts[number + 1]):
                draw, counts = step.draws[index], index < step.draw_starts[number] + taken[number]
                assert step.positions[step.draw_rows[index]] == draw.position - 1
                if draw.given is not None and counts:
                    assert self.unscored[sequence].pop(0) == draw.position
                elif sequence.drafter and step.max_rows > 1:
                    self.seen["draft taken" if counts else "draft dropped"] += 1

    def start_read(self):
        sequence = self.pick(Phase.PULLING)
        if sequence not in self.admitted or any(read[0] is sequence for read in self.reads):
            return
        if not sequence.missing_tokens or self.random.random() < 0.1:
            self.scheduler.start_running(sequence)
            return
        length = sequence.num_computed + self.random.randint(1, 3) * self.size
        length = min(length, sequence.prefix_length)
        pages = sequence.pages[sequence.num_computed // self.size : -(-length // self.size)]
        self.cache.begin_write(pages)
        self.reads.append((sequence, pages, length))

    def end_read(self):
        if not self.reads:
            return
        sequence, pages, length = self.reads.pop(self.random.randrange(len(self.reads)))
        slots = [page * self.size + offset for page in pages for offset in range(self.size)]
        self.slots.update(dict.fromkeys(slots, "stale bytes"))
        self.cache.end_write(pages)
        self.seen["pull" if sequence else "late bytes"] += 1
        if sequence:
            kv = kv_of(sequence.root, sequence.tokens[:length])[sequence.num_computed :]
            self.slots.update(zip(slots, kv, strict=False))
            self.scheduler.record_pull(sequence, length)

    def fail_pull(self):
        if (sequence := self.pick(Phase.PULLING)) in self.admitted:
            self.abandon_read(sequence)
            self.admitted.remove(sequence)
            self.scheduler.requeue(sequence)

    def abandon_read(self, sequence):
        self.reads = [(None, *read[1:]) if read[0] is sequence else read for read in self.reads]

    def return_pins(self):
        for sequence in self.sequences:
            if sequence.kind is not Kind.GENERATE and sequence.num_computed == len(sequence.tokens):
                assert not self.unscored.get(sequence) or sequence.phase is Phase.ENDED
                self.scheduler.end(sequence)

    def contents(self, table, length):
        slots = (table[at // self.size] * self.size + at % self.size for at in range(length))
        return [self.slots.get(slot) for slot in slots]

    def check_accounts(self):
        held = {page for sequence in self.sequences for page in sequence.pages}
        being_read = {page for _, pages, _ in self.reads for page in pages}
        restores = [copy for copy in self.copies if not copy.to_host]
        being_read |= {page for copy in restores for page in copy.pages}
        counts = self.cache.counts()
        assert counts.in_use == len(held)
        assert counts.quarantined == len(being_read - held)
        assert sum(counts[1:]) == counts.total
        assert {page for step in self.steps for page in step.pages} <= held
        running = [each for each in self.scheduler.active if each.kind is not Kind.CACHE_PIN]
        assert len(running) <= self.scheduler.config.max_running
        for sequence in self.sequences:
            self.parents.update(zip(sequence.page_hashes[1:], sequence.page_hashes, strict=False))
            if sequence.phase is Phase.WAITING or (
                sequence.phase is Phase.ENDED and not sequence.steps_in_flight
            ):
                assert not sequence.pages
            if self.scheduler.config.reuse_prefixes:
                assert len(sequence.page_hashes) >= sequence.num_computed // self.size
            kv = kv_of(sequence.root, sequence.tokens[: sequence.num_computed])
            assert self.contents(sequence.pages, sequence.num_computed) == kv
        self.sequences = [s for s in self.sequences if s.phase is not Phase.ENDED or s.pages]


def live_through(seed):
    world = World(seed)
    progress = {world.launch: 30, world.complete: 25, world.start_read: 12, world.end_read: 8}
    progress |= {world.end_copy: 15, world.return_pins: 3}
    trouble = {world.arrive: 7, world.pin: 3, world.abort: 2, world.fail_pull: 2}
    events = progress | trouble | {world.cache.evict_all: 0.15, world.flush: 0.15}
    for event in world.random.choices(list(events), events.values(), k=800):
        event()
        world.check_accounts()
    for _ in range(5000):
        if world.scheduler.is_idle and not world.reads:
            break
        for event in progress:
            event()
            world.check_accounts()
    return world


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (50, 100, 150))]
)
def test_no_page_leaks_and_no_page_is_wrong(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 50):
        world = live_through(seed)
        assert world.scheduler.is_idle, f"seed {seed} is stuck"
        counts = world.cache.counts()
        assert counts.free + counts.cached == counts.total
        for sequence, answer in world.expected.items():
            assert sequence.tokens == (
                answer if sequence.finish else answer[: len(sequence.tokens)]
            )
        for child, parent in world.parents.items():
            assert world.cache.match([parent]) or not world.cache.match([child])
        if world.host:
            assert world.host.slots.counts().in_use == 0
        world.flush()
        with world.cache.directory.followed(lambda: None) as hashes:
            assert not hashes
        seen += world.seen + Counter(retraction=world.scheduler.retractions)
    hazards = [
        "abort WAITING",
        "abort PULLING",
        "abort RUNNING",
        "pull",
        "late bytes",
        "retraction",
        "draft taken",
        "draft dropped",
        "preemption",
        "pin",
        "pin from host",
        "pin retracted",
        "save",
        "restore",
    ]
    assert all(seen[hazard] >= 10 for hazard in hazards), seen
    assert seen["abort restoring"] and seen["flush while copying"], seen
