"""What a grammar process computes, against llguidance's own forcing and the tokenizer."""

import itertools
import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, normalizers

from kvrelay.core.sampling_params import JSON_SPACING, Grammar
from kvrelay.sampling.grammar.matcher import Matcher
from kvrelay.sampling.grammar.vocabulary import GrammarVocabulary
from tests.sampling.test_grammars import EOS, SCHEMAS


def allowed(mask):
    return [
        8 * at + bit for at, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1
    ]


def begun(vocabulary, grammar, *stops):
    matcher = Matcher(vocabulary, grammar)
    matcher.begin([EOS, *stops])
    return matcher


def any_answer(matcher, chance):
    tokens = []
    while EOS not in tokens:
        forced, mask = matcher.next_tokens()
        tokens += forced
        if mask:
            tokens.append(chance.choice(allowed(mask)))
            if tokens[-1] != EOS:
                matcher.accept(tokens[-1:])
    return tokens[:-1]


@pytest.fixture(scope="module", params=["byte_level_folder", "sentencepiece_folder"])
def awkward(request, tmp_path_factory):
    """A tokenizer that normalizes, with added tokens of every kind, and its vocabulary."""
    folder = tmp_path_factory.mktemp("awkward")
    tokenizer = Tokenizer.from_file(str(request.getfixturevalue(request.param) / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>", "<end>", "<named>", "déjà", AddedToken("<sep>", rstrip=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<named>"]}')
    return tokenizer, GrammarVocabulary(folder, tokenizer.get_vocab_size() + 5)


def test_it_forces_the_tokens_that_llguidance_would(byte_level_folder):
    theirs = LLTokenizer(str(byte_level_folder / "tokenizer.json"), eos_token=EOS)
    vocabulary, chance = GrammarVocabulary(byte_level_folder, theirs.vocab_size), random.Random(0)
    for schema in map(json.dumps, SCHEMAS):
        ours = begun(vocabulary, Grammar("json_schema", schema))
        oracle = LLMatcher(theirs, LLMatcher.grammar_from_json_schema(schema, JSON_SPACING))
        while not oracle.is_stopped():
            expected = []
            while run := oracle.compute_ff_tokens():
                expected += run
                oracle.consume_tokens(run)
            if oracle.is_stopped():
                assert ours.next_tokens() == ([*expected, EOS], None)
                break
            (forced, mask), choices = ours.next_tokens(), allowed(oracle.compute_bitmask())
            assert (forced, set(allowed(mask))) == (expected, set(choices))
            if (token := chance.choice(choices)) == EOS:
                break
            oracle.consume_token(token)
            ours.accept([token])


@pytest.mark.parametrize("text", ["a<think>b", "a déjà vu", "<sep>  a", "e\u0301!", "a<named>b"])
@pytest.mark.parametrize("times", [1, 80], ids=["short", "long"])
def test_forced_text_comes_out_as_it_was_written(awkward, text, times):
    tokenizer, vocabulary = awkward
    grammar = Grammar("regex", f"[xy]({text}){{{times}}}[xy]")
    tokens = any_answer(begun(vocabulary, grammar), random.Random(0))
    assert tokenizer.token_to_id("<named>") not in tokens  # the router would leave it out
    added, anchor, spelled = tokenizer.get_added_tokens_decoder(), tokenizer.token_to_id("a"), ""
    for is_added, group in itertools.groupby(tokens, added.__contains__):
        if is_added:
            spelled += "".join(added[token].content for token in group)
        else:  # after another token, or a leading space would be dropped
            spelled += tokenizer.decode([anchor, *group])[1:]
    assert spelled[1:-1] == text * times


def test_a_marker_stays_a_choice_before_long_forced_text(awkward):
    tokenizer, vocabulary = awkward
    marker = tokenizer.token_to_id("<think>")
    grammar = Grammar("lark", f'start: <[{marker}]>? "{"<b>" * 200}"')
    forced, mask = begun(vocabulary, grammar).next_tokens()
    assert not forced and marker in allowed(mask) and len(allowed(mask)) > 1


def test_an_ending_that_is_not_special_comes_only_where_the_grammar_is_complete(awkward):
    tokenizer, vocabulary = awkward
    ending = tokenizer.token_to_id("<end>")
    matcher = begun(vocabulary, Grammar("regex", "[^.]*[.]a*"), ending)
    assert ending not in allowed(matcher.next_tokens().mask)
    matcher.accept([tokenizer.token_to_id(".")])
    assert ending in allowed(matcher.next_tokens().mask)
