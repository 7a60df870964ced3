"""A model's tokens as llguidance sees them: which are text, and what each one spells."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from kvrelay.config.hf_config import read_json, read_optional_json
from kvrelay.errors import InvalidRequest


class GrammarVocabulary:
    """Left to itself, llguidance takes every added token like `<think>` for a special one, which
    no text matches. Here a token is special only if the router leaves it out of the text."""

    bos_token_id = None  # `TokenizerWrapper` reads this, and the next three

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.eos_token_id = vocab_size  # one of our own, for whichever ones a request has
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        self.added_text_ids: list[int] = []
        try:
            self._read(folder, vocab_size)
            self.tokenizer = LLTokenizer(TokenizerWrapper(self))
        except Exception as error:  # llguidance and the file's layout can each fail in many ways
            cause = error.__cause__ or error  # `read_json` adds the path, which callers may not see
            reason = "there is none" if isinstance(cause, FileNotFoundError) else str(cause)
            raise InvalidRequest(
                f"Grammars need a tokenizer.json that fits the model: {reason}."
            ) from None
        special = set(self.special_token_ids)
        self.id_of_byte = {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`: the tokenizer's own, unless it normalizes or strips."""
        tokens = self._plain.tokenize_bytes(text)
        if b"".join([self.tokens[token] for token in tokens]) == text:
            return tokens
        return self._plain.greedy_tokenize(text.decode())

    def _read(self, folder: Path, vocab_size: int) -> None:
        description = read_json(folder / "tokenizer.json")
        added = description["added_tokens"]  # a model may read some that it cannot write
        added[:] = [token for token in added if token["id"] < vocab_size]
        configured = set(_configured_special_tokens(folder))
        for token in added:
            token["special"] |= token["content"] in configured
        _unspell_special_tokens(description)
        self._plain = plain = LLTokenizer(json.dumps(description), vocab_size, slices=[])

        added_text = {token["id"]: token["content"] for token in added if not token["special"]}
        is_byte_level = "ByteLevel" in json.dumps(description["decoder"])
        self.added_text_ids = list(added_text)
        for token in range(vocab_size):
            text, is_special = plain.decode_bytes([token]), plain.is_special_token(token)
            if token in added_text and (is_special or is_byte_level):
                text = added_text[token].encode()
            elif is_special or text == b"<[%d]>" % token:  # how llguidance shows an unused id
                self.special_token_ids.append(token)
            self.tokens.append(text)
        self.tokens.append(b"<\0end>")
        self.special_token_ids.append(self.eos_token_id)


def _configured_special_tokens(folder: Path) -> Iterator[str]:
    """transformers makes these special, whatever tokenizer.json says of them."""
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        config = read_optional_json(path)
        named = [value for key, value in config.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = config.get(key) or []
            named += listed.values() if isinstance(listed, dict) else listed
        named += [
            each for each in config.get("added_tokens_decoder", {}).values() if each["special"]
        ]
        for token in named:
            yield token["content"] if isinstance(token, dict) else token


def _unspell_special_tokens(description: dict[str, Any]) -> None:
    """Rename them, since forced text that spells one must stay ordinary text."""
    model = description["model"]
    for token in description["added_tokens"]:
        if not token["special"]:
            continue
        name, token["content"] = token["content"], f"<\0{token['id']}>"
        if isinstance(model["vocab"], dict) and name in model["vocab"]:
            model["vocab"][token["content"]] = model["vocab"].pop(name)
        if model.get("unk_token") == name:
            model["unk_token"] = token["content"]
