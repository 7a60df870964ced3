"""A long text is tokenized in windows, and gets the ids that transformers gives it whole."""

import random

import pytest
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvrelay_router.tokenizer import tokenizer as tokenizer_module
from kvrelay_router.tokenizer import windows
from kvrelay_router.tokenizer.tokenizer import ChatOptions, Tokenizer

WINDOW, MARGIN = 8192, 256
# Llama 3's and Qwen's: a run of white space is cut after its last line break, however far that is.
LLAMA_3_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    "the",
    " fox",
    "é",
    "e\u0301",
    "中文",
    "😀",
    " ",
    "  ",
    "\n",
    "\r\n",
    "12345",
    "'s",
    "</s>",
]


def mixed(seed, longest_run):
    draw = random.Random(seed)
    pieces = []
    while sum(map(len, pieces)) < 5 * WINDOW:
        run = draw.randint(1, longest_run) if draw.random() < 0.02 else 1
        pieces.append(draw.choice([*PIECES, "<|im_end|>", "a"]) * run)
    return "".join(pieces)


TEXTS = {
    "prose": "The quick brown fox jumps over the lazy dog. " * 900,
    "one word": "a" * 40_001,
    "digits": "7" * 40_000,
    "spaces": " " * 40_001,
    "a far line break": "a\n" + " " * 40_000 + "\nb",
    "no far line break": "a\n" + " " * 40_000 + "b",
    "emoji": "😀" * 9000,
    **{f"mixed {seed}": mixed(seed, longest) for seed, longest in enumerate((3, 300, 3000))},
}


def trained(backend, **options):
    corpus = [mixed(9, 20)[:5000], TEXTS["prose"][:500], *["\n    \n", "aaaaaaaa", "77777"] * 50]
    corpus.append("a\n \n" * 3000)  # so that a line break merges with a space before all else
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], max_token_length=16, **options
    )
    backend.train_from_iterator(corpus, trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=["SmolLM2", "Llama 3's kind", "SentencePiece's kind"])
def oracle(request, real_model):
    if request.param == "SmolLM2":
        return AutoTokenizer.from_pretrained(real_model)
    backend = Backend(models.BPE())
    if request.param == "SentencePiece's kind":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        return trained(backend)
    backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(LLAMA_3_SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return trained(backend, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


@pytest.fixture(scope="module")
def tokenizer(oracle):
    return Tokenizer(oracle, frozenset(), ChatOptions())


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", WINDOW)
    monkeypatch.setattr(tokenizer_module, "WINDOW_BYTES", WINDOW)
    monkeypatch.setattr(windows, "MARGIN_CHARACTERS", MARGIN)


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_ids_of_the_whole_text(tokenizer, oracle, name, monkeypatch):
    text, lengths, encode = TEXTS[name], [], tokenizer._encoding
    monkeypatch.setattr(
        tokenizer, "_encoding", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
    )
    adds = name != "prose"
    parts = list(tokenizer.encode_in_parts(text, add_special_tokens=adds))
    ids = [each for part, _ in parts for each in part]
    assert ids == oracle.encode(text, add_special_tokens=adds)
    assert [is_last for _, is_last in parts] == [False] * (len(parts) - 1) + [True]
    assert max(lengths) < 2 * WINDOW
    assert tokenizer.decode(ids, keep_special_tokens=False) == oracle.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize("digits", [3000, 3001, 3002])
def test_digits_that_are_grouped_from_the_right_keep_their_groups_across_windows(digits):
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated")
    oracle = trained(backend)
    text = "a " * (WINDOW // 2 - 1000) + "7" * digits + " a" * 1000
    parts = list(
        Tokenizer(oracle, frozenset(), ChatOptions()).encode_in_parts(text, add_special_tokens=True)
    )
    assert len(parts) > 1
    assert [each for part, _ in parts for each in part] == oracle.encode(text)


def test_another_kind_of_tokenizer_takes_the_text_whole_and_decodes_in_its_own_way():
    vocabulary = {"[UNK]": 0, "a": 1, ",": 2}
    backend = Backend(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True)
    tokenizer = Tokenizer(inner, frozenset(), ChatOptions())
    assert list(tokenizer.encode_in_parts("a, " * WINDOW, add_special_tokens=True)) == [
        ([1, 2] * WINDOW, True)
    ]
    assert tokenizer.decode([1, 2, 1], keep_special_tokens=True) == "a, a"
