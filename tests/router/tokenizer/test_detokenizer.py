import random

import pytest
from transformers import AutoTokenizer

from kvrelay_router.tokenizer.detokenizer import Detokenizer, StopStrings
from kvrelay_router.tokenizer.vocabulary import Vocabulary

TEXTS = [
    "the cat , the hat . it 's café",
    "Parrots 🦜🦜 say 鸚鵡 and 👩‍👩‍👧",
    "def f():\n\treturn   1  \n\n",
    "a real \ufffd stays",
]


@pytest.fixture(scope="module", params=["byte_level_folder", "sentencepiece_folder"])
def oracle(request):
    return AutoTokenizer.from_pretrained(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def vocabulary(oracle):
    return Vocabulary(oracle)


def text_of(vocabulary, prompt, answer):
    detokenizer = Detokenizer(vocabulary, prompt, False, False)
    return "".join(detokenizer.add(token_id) for token_id in answer)


def whole_characters(oracle, ids, text):
    """The start of `text` that `ids` spell out in full, by the tokenizer's own offsets."""
    offsets = oracle(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return text[: offsets[len(ids)][0]] if len(ids) < len(offsets) else text


@pytest.mark.parametrize("text", TEXTS)
def test_the_answer_is_what_the_prompt_lacks_wherever_the_two_are_cut(oracle, vocabulary, text):
    ids = oracle.encode(text, add_special_tokens=False)
    for start in range(1, len(ids)):
        in_prompt = len(whole_characters(oracle, ids[:start], text))
        for end in range(start + 1, len(ids) + 1):
            expected = whole_characters(oracle, ids[:end], text)[in_prompt:]
            assert text_of(vocabulary, ids[:start], ids[start:end]) == expected


def test_every_token_is_spelled_as_transformers_decodes_it(oracle, vocabulary):
    prompt = oracle.encode("a", add_special_tokens=False)
    for token_id in range(len(oracle)):
        decoded = oracle.decode([*prompt, token_id], clean_up_tokenization_spaces=False)
        assert "a" + vocabulary.bytes_of(token_id).decode(errors="replace") == decoded


def test_a_character_that_the_prompt_leaves_unfinished_does_not_spoil_the_answer(
    oracle, vocabulary
):
    prompt = oracle.encode("Look 🦜")[:-1]
    answer = oracle.encode("a the end", add_special_tokens=False)[1:]
    assert text_of(vocabulary, prompt, answer) == " the end"


def test_a_stray_byte_does_not_hold_back_the_text_after_it(oracle, vocabulary):
    first, *answer = oracle.encode("a the end", add_special_tokens=False)
    stray = oracle.encode("🦜")[-1]
    assert text_of(vocabulary, [first], [stray, *answer]) == "\ufffd the end"


def test_special_and_padding_tokens_give_no_text(oracle, vocabulary):
    first, *answer = oracle.encode("a the end", add_special_tokens=False)
    silent = [oracle.bos_token_id, oracle.eos_token_id, len(oracle) + 5]
    assert text_of(vocabulary, [first, len(oracle)], silent + answer + silent) == " the end"


def test_part_of_a_character_is_labelled_by_its_bytes(oracle, vocabulary):
    assert vocabulary.label_of(oracle.encode("🦜")[-1]) == r"\x9c"


def test_no_part_of_a_stop_string_is_sent():
    stops = StopStrings(["</end>"])
    assert [stops.feed(piece) for piece in ["a<", "/en", "d>b"]] == ["a", "", ""]
    assert (stops.matched, stops.release()) == ("</end>", "")


def test_a_near_miss_is_sent_whole_as_soon_as_it_misses():
    stops = StopStrings(["</end>"])
    assert [stops.feed(piece) for piece in ["</en", "x<", "/e"]] == ["", "</enx", ""]
    assert (stops.matched, stops.release()) == (None, "</e")


def test_the_stop_string_that_starts_first_wins():
    stops = StopStrings(["b", "abc"])
    assert (stops.feed("xabc"), stops.matched) == ("x", "abc")


def test_overlapping_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    for _ in range(2000):
        strings = [word(2, 6) for _ in range(rng.randint(1, 3))]
        stops, text, sent = StopStrings(strings), "", ""
        while stops.matched is None and len(text) < 30:
            piece = word(0, 3)
            text += piece
            sent += stops.feed(piece)
            starts = [text.index(string) for string in strings if string in text]
            assert bool(starts) == (stops.matched is not None)
            if not starts:
                starts = [
                    start
                    for start in range(len(text) + 1)
                    if any(string.startswith(text[start:]) for string in strings)
                ]
            assert sent == text[: min(starts)]
