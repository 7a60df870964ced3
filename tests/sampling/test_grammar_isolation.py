"""One request's grammar, however slow, large or faulty, holds up and fails no other."""

import asyncio
import contextlib
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.rig.checkpoints import save_tiny_chat_model
from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar import compiler, messages, processes
from kvrelay.sampling.grammar.state import GrammarState
from kvrelay.worker.main import _PREFILL_NICENESS
from kvrelay_decode.service import DECODE
from tests.support.gates import StepGate, decoded_together
from tests.support.in_process import counters, in_process_cluster, routed, running_worker, until

EOS = 2
WORDS = Grammar("regex", "[a-z]{2,5}( and then [a-z]{2,5}){400}")
NOTE = {"type": "string", "pattern": "^[a-zA-Z ]*[aeiou][a-zA-Z ]{12}$", "maxLength": 300}
NUMBERS_OR_NOTE = {
    "anyOf": [
        {"type": "array", "items": {"type": "integer"}, "minItems": 300},
        {"type": "object", "required": ["note"], "properties": {"note": NOTE}},
    ]
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


async def constrained(cluster, grammar, tokens=12, **options):
    options = {"temperature": 1.0, "stop_token_ids": frozenset([EOS]), **options}
    return (await cluster.generate([4093, 198], tokens, grammar=grammar, **options)).tokens


def slow_to_compile(number):
    """llguidance's converter from GBNF is quadratic: this takes it minutes."""
    rules = "".join(f'r{n} ::= "{number}" r{n + 1}\n' for n in range(15_000))
    return Grammar("ebnf", f'root ::= r0\n{rules}r15000 ::= "."')


def supervisor_of(cluster):
    return cluster.decode.engine.sampling.grammars.supervisor


def state_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


class RequestGate:
    """Stops each grammar process just before its `number`th request of one kind."""

    def __init__(self, monkeypatch, kind, number=1):
        self.stopped, self.requests = [], []
        call = processes.GrammarProcess.call

        def gated(process, request):
            if isinstance(request, kind):
                self.requests.append(request)
                if len(self.requests) == number:
                    os.kill(process.pid, signal.SIGSTOP)
                    self.stopped.append(process.pid)
            return call(process, request)

        monkeypatch.setattr(processes.GrammarProcess, "call", gated)

    def signal(self, number):
        os.kill(self.stopped[0], number)


async def test_a_lexer_error_fails_only_its_own_request(model, tokenizer):
    schema = Grammar("json_schema", json.dumps(NUMBERS_OR_NOTE))
    array, note = ({"logit_bias": ((tokenizer.token_to_id(each), 100.0),)} for each in "[{")

    async def refusal():
        with pytest.raises(InvalidRequest, match="lexer error"):
            await constrained(cluster, schema, 60, **note)

    async with in_process_cluster(model, colocated=True) as cluster:
        alone = await constrained(cluster, schema, 60, **array)
        numbers = constrained(cluster, schema, 60, **array)
        beside, _ = await decoded_together(cluster.decode, numbers, refusal())
        later = await constrained(cluster, schema, 60, **array)
    assert alone == beside == later and len(alone) == 60


async def test_forced_text_is_found_only_as_far_as_a_step_can_use(model, tokenizer, monkeypatch):
    runs, advance = [], GrammarState.advance

    async def counting(state, tokens):
        await advance(state, tokens)
        runs.append(len(state._forced))

    monkeypatch.setattr(GrammarState, "advance", counting)
    words = Grammar("ebnf", 'root ::= ("a"|"b") "-" w{20000}\nw ::= "hello "')
    terabytes = Grammar("regex", "(((hello ){9000}){9000}){9000}")
    async with in_process_cluster(model, colocated=True) as cluster:
        short = await asyncio.gather(*(constrained(cluster, words, 4, seed=n) for n in range(8)))
        long = await constrained(cluster, terabytes, 150)
    assert {tokenizer.decode([token.id for token in each]) for each in short} == {
        "a-hello hello",
        "b-hello hello",
    }
    assert [token.id for token in long] == tokenizer.encode("hello " * 200).ids[:150]
    assert 0 < max(runs) <= 64


@pytest.mark.parametrize(
    ("kind", "number"),
    [(messages.LoadVocabulary, 1), (messages.Compile, 1), (messages.Advance, 3)],
    ids=["the first grammar", "a compile", "a mask"],
)
async def test_others_go_on_while_a_grammar_is_stuck(model, monkeypatch, kind, number):
    gate = RequestGate(monkeypatch, kind, number)
    async with in_process_cluster(model, colocated=True) as cluster:
        stuck = asyncio.create_task(constrained(cluster, WORDS))
        await until(lambda: gate.stopped)
        assert len((await cluster.generate([5], 20)).tokens) == 20
        if kind is not messages.LoadVocabulary:
            assert await constrained(cluster, Grammar("regex", "yes|no"))
        assert not stuck.done()
        gate.signal(signal.SIGCONT)
        assert await stuck == await constrained(cluster, WORDS)


async def test_an_answer_outlives_its_grammar_processes(model, monkeypatch):
    async with in_process_cluster(model, colocated=True) as cluster:
        undisturbed = await constrained(cluster, WORDS, 150)
        gate = RequestGate(monkeypatch, messages.Advance, 25)
        answer = asyncio.create_task(constrained(cluster, WORDS, 150))
        await until(lambda: gate.stopped)
        for process in supervisor_of(cluster).processes:  # as systemd stops a service
            os.kill(process.pid, signal.SIGTERM)
        assert await constrained(cluster, WORDS) == undisturbed[:12]
        assert len(supervisor_of(cluster).processes) == 3
        os.killpg(os.getpgid(gate.stopped[0]), signal.SIGKILL)
        assert await answer == undisturbed


async def test_others_go_on_while_a_long_answer_is_replayed(model, monkeypatch):
    first_life = contextlib.AsyncExitStack()
    old = await first_life.enter_async_context(running_worker(DECODE, model))
    async with first_life, routed(None, old) as cluster:
        undisturbed = await constrained(cluster, WORDS, 300)
        steps, replay = StepGate(old, allowed=90), RequestGate(monkeypatch, messages.Replay)
        answer = asyncio.create_task(constrained(cluster, WORDS, 300))
        await until(lambda: steps.held)
        await first_life.aclose()
        async with running_worker(DECODE, model, port=int(old.address.rpartition(":")[2])):
            await until(lambda: replay.stopped)
            assert len((await cluster.generate([5], 20)).tokens) == 20
            replay.signal(signal.SIGCONT)
            assert await answer == undisturbed


async def test_a_retracted_answer_gives_up_its_process_and_changes_no_bit(model):
    async with in_process_cluster(model, colocated=True, max_total_tokens=160) as cluster:
        alone = [await constrained(cluster, WORDS, 100, seed=seed) for seed in range(3)]
        calls = (constrained(cluster, WORDS, 100, seed=seed) for seed in range(3))
        assert await decoded_together(cluster.decode, *calls) == alone
        assert cluster.decode.engine.loop.scheduler.retractions > 0
        assert len(supervisor_of(cluster).processes) == 2  # the vocabulary's and the grammar's


async def test_an_answer_that_starts_over_with_the_long_rope_keeps_its_grammar(tmp_path, tokenizer):
    model = save_tiny_chat_model(tmp_path)
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    answers = []
    for is_stepwise in (False, True):
        flags = {"colocated": True, "disable_jump_forward": is_stepwise}
        async with in_process_cluster(model, **flags) as cluster:
            answers.append(await constrained(cluster, WORDS, 60))
            assert counters(cluster.decode).prompt_rows > 32
    assert answers[0] == answers[1]
    assert re.match("([a-z]{2,5} and then ){10}", tokenizer.decode([t.id for t in answers[0]]))


async def test_slow_grammars_are_time_sliced_and_end_with_their_requests(model, monkeypatch):
    async with in_process_cluster(model, colocated=True) as cluster:
        await constrained(cluster, WORDS)
        supervisor = supervisor_of(cluster)
        supervisor._slow_cores = 1
        slow = [asyncio.create_task(constrained(cluster, slow_to_compile(n))) for n in range(4)]
        await until(lambda: len(supervisor.busy) == 4)
        pids = [process.pid for process in supervisor.busy]
        await until(lambda: sorted(map(state_of, pids)) == ["R", "T", "T", "T"])
        assert await constrained(cluster, Grammar("regex", "yes|no"))

        for request in slow[1:]:
            request.cancel()
        await until(lambda: sum(bool(state_of(pid)) for pid in pids) == 1)
        monkeypatch.setattr(processes, "MAX_CPU_SECONDS", 0.1)
        with pytest.raises(InvalidRequest, match=r"took over 0\.1 s"):
            await slow[0]
        await until(lambda: not any(map(state_of, pids)))


async def test_the_grammar_that_takes_the_most_memory_fails_alone(model, monkeypatch):
    monkeypatch.setattr(processes, "SHARED_BYTES", 8 << 20)
    fields = {f"field_{number}": {"type": "integer"} for number in range(12_000)}
    large = Grammar("json_schema", json.dumps({"type": "object", "properties": fields}))
    async with in_process_cluster(model, colocated=True) as cluster:
        alone = await constrained(cluster, WORDS)
        gate = StepGate(cluster.decode, allowed=2)
        beside = asyncio.create_task(constrained(cluster, WORDS))
        await until(lambda: gate.held)
        with pytest.raises(InvalidRequest, match="more than 4 MiB of memory"):
            await constrained(cluster, large)
        gate.allow()
        assert await beside == alone


async def test_masks_yield_to_steps_but_not_to_a_prefill_worker(model):
    async with in_process_cluster(model, colocated=True) as cluster:
        await constrained(cluster, WORDS)
        for process in supervisor_of(cluster).processes:
            assert 0 < os.getpriority(os.PRIO_PROCESS, process.pid) - os.nice(0) < _PREFILL_NICENESS


async def test_only_the_last_grammars_are_kept(model, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    compiles = RequestGate(monkeypatch, messages.Compile, number=0).requests
    async with in_process_cluster(model, colocated=True) as cluster:
        for text in "abcdcda":
            await constrained(cluster, Grammar("regex", text))
        assert "".join(request.grammar.text for request in compiles) == "abcda"
        assert len(supervisor_of(cluster).processes) == 3


async def test_text_that_spells_an_added_token_is_matched(tmp_path):
    model = save_tiny_chat_model(tmp_path)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(model / "tokenizer.json"))
    grow_vocabulary(model, tokenizer.get_vocab_size())
    opener, closer = map(tokenizer.token_to_id, ["<think>", "</think>"])
    thought = "<think>[a-z]{3}</think>(yes|no)"
    patterns = {
        Grammar("regex", thought): thought,
        Grammar("regex", "(<think>a|</think>b)"): "(<think>a|</think>b)",
        Grammar("ebnf", 'root ::= "<think>" [a-z]{3} "</think>" ("yes" | "no")'): thought,
        Grammar("json_schema", '{"const": "a<think>b"}'): '"a<think>b"',
        Grammar("lark", f'start: <[{opener}]> /[a-z]{{3}}/ <[{closer}]> ("yes" | "no")'): thought,
    }
    async with in_process_cluster(model, colocated=True) as cluster:
        answers = [await constrained(cluster, grammar, 30) for grammar in patterns]
    for tokens, pattern in zip(answers, patterns.values(), strict=True):
        assert re.fullmatch(pattern, tokenizer.decode([token.id for token in tokens]))
        assert tokens[-1].id == EOS
    assert answers[0][0].id == opener  # as the model knows it, and not in pieces


def grow_vocabulary(model, size):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": size}))
    weights = load_file(model / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.resize(weights[name], (size, config["hidden_size"]))
    save_file(weights, model / "model.safetensors")
