"""`allowed_token_ids` and `bad_words` on the workers, checked by transformers' processors."""

import asyncio
import contextlib

import pytest
from tokenizers import Tokenizer
from transformers import NoBadWordsLogitsProcessor, PrefixConstrainedLogitsProcessor

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay_decode.service import DECODE
from tests.sampling.test_logits_processor import PROMPT, greedy_with_transformers
from tests.support.gates import StepGate, decoded_together
from tests.support.in_process import in_process_cluster, routed, running_worker, until

EOS = 2
ALLOWED = (5, 6, 7, 8)
# Among four tokens these come up all the time. 8 ends none of them, so it is always left.
WORDS = ((5, 5), (6, 6), (7, 7), (8, 5), (8, 8, 6), (5, 6, 7), (7, 8, 8, 7))
BANS = {"allowed_token_ids": ALLOWED, "bad_words": WORDS}


def ids_of(answer):
    return [token.id for token in answer.tokens]


def holds(ids, word):
    return any(tuple(ids[at : at + len(word)]) == word for at in range(len(ids)))


async def test_bans_match_transformers_and_turn_drafts_off(tiny_model):
    flags = {"dtype": "float32", "speculative_algorithm": "ngram"}
    async with in_process_cluster(tiny_model, **flags) as cluster:
        plain = ids_of(await cluster.generate(PROMPT, 30))
        words = ((plain[9],), tuple(plain[2:5]))
        without, among, across = await asyncio.gather(
            cluster.generate(PROMPT, 30, bad_words=words),
            cluster.generate(PROMPT, 30, **BANS),
            cluster.generate(PROMPT, 30, bad_words=((PROMPT[-1], plain[0]),)),
        )
    only = PrefixConstrainedLogitsProcessor(lambda batch, tokens: list(ALLOWED), 1)
    for answer, banned, others in ((without, words, []), (among, WORDS, [only])):
        processors = [NoBadWordsLogitsProcessor([list(word) for word in banned]), *others]
        ids, logprobs = zip(*greedy_with_transformers(tiny_model, processors, 30), strict=True)
        assert ids_of(answer) == list(ids) != plain
        assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=0.005)
    assert ids_of(across)[0] == plain[0]  # as in vLLM, a word does not start in the prompt


async def test_overlap_retraction_and_failover_change_no_token(tiny_model):
    options = {"temperature": 5.0, **BANS}
    requests = [(PROMPT[:n], 70) for n in (30, 20, 3)]
    first_life = contextlib.AsyncExitStack()
    old = await first_life.enter_async_context(
        running_worker(DECODE, tiny_model, disable_overlap_schedule=True)
    )
    async with first_life, routed(None, old) as cluster:
        alone = [ids_of(await cluster.generate(*request, **options)) for request in requests]
        gate = StepGate(old, allowed=9)
        moving = asyncio.create_task(cluster.generate(*requests[0], **options))
        await until(lambda: gate.held)
        await first_life.aclose()
        port = int(old.address.rpartition(":")[2])
        async with running_worker(DECODE, tiny_model, port=port, max_total_tokens=160) as new:
            moved = await moving
            together = await decoded_together(
                new, *(cluster.generate(*request, **options) for request in requests)
            )
    assert (ids_of(moved), moved.route.migrations) == (alone[0], 1)
    assert list(map(ids_of, together)) == alone
    assert sum(answer.route.retractions for answer in together) > 0
    assert {token for ids in alone for token in ids} == set(ALLOWED)
    assert not any(holds(ids, word) for ids in alone for word in WORDS)


async def test_bans_that_leave_no_token_fail_with_their_names(tiny_model):
    only_a_stop = {"allowed_token_ids": (5,), "stop_token_ids": frozenset([5])}
    async with in_process_cluster(tiny_model) as cluster:
        turns, stopped, too_short, stuck, outside = await asyncio.gather(
            cluster.generate(PROMPT, 9, allowed_token_ids=(5, 6), bad_words=((5, 5), (6, 6))),
            cluster.generate(PROMPT, 9, **only_a_stop),
            cluster.generate(PROMPT, 9, **only_a_stop, min_new_tokens=1),
            cluster.generate(PROMPT, 9, allowed_token_ids=(5,), bad_words=((5, 5, 5),)),
            cluster.generate(PROMPT, 9, bad_words=((5, 2**20),)),
            return_exceptions=True,
        )
    assert ids_of(turns)[:8] in ([5, 6] * 4, [6, 5] * 4)
    assert (ids_of(stopped), stopped.finish) == ([5], "stop")
    assert all(isinstance(each, InvalidRequest) for each in (too_short, stuck, outside))
    assert "allowed_token_ids and the minimum length" in too_short.message
    assert "allowed_token_ids and bad_words after 2 tokens" in stuck.message
    assert stuck.param == "allowed_token_ids"


@pytest.mark.parametrize("disable_jump_forward", [False, True])
async def test_bans_hold_under_a_grammar_and_for_what_it_forces(real_model, disable_jump_forward):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    text = "one two three four five"
    forced, seven = tokenizer.encode(text).ids, tokenizer.token_to_id("7")
    flags = {"colocated": True, "disable_jump_forward": disable_jump_forward}
    async with in_process_cluster(real_model, **flags) as cluster:

        def run(pattern, **bans):
            grammar, stops = Grammar("regex", pattern), frozenset([EOS])
            return cluster.generate([4093, 198], 9, grammar=grammar, stop_token_ids=stops, **bans)

        digits, optional, unharmed, in_a_run, letters = await asyncio.gather(
            run(r"\d{3}", allowed_token_ids=(seven,)),
            run(r"7[a-z]?", allowed_token_ids=(seven,)),
            run(text, bad_words=((forced[1], forced[3]),)),
            run(text, bad_words=(tuple(forced[2:4]),)),
            run("[a-z]+", allowed_token_ids=(seven,)),
            return_exceptions=True,
        )
    assert (ids_of(digits), ids_of(optional)) == ([seven] * 3 + [EOS], [seven, EOS])
    assert ids_of(unharmed) == [*forced, EOS]
    assert "bad_words and the grammar after 3 tokens" in in_a_run.message
    assert "allowed_token_ids and the grammar after 0 tokens" in letters.message
