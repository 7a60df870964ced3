import pytest
from transformers import AutoTokenizer

from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.vocabulary import Vocabulary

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
    detokenizer = Detokenizer(vocabulary, prompt)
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
