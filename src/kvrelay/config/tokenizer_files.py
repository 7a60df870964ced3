"""Reads a tokenizer's vocabulary without loading the tokenizer."""

from pathlib import Path

from kvrelay.config.hf_config import read_json
from kvrelay.errors import SetupError


def token_names(folder: Path) -> dict[int, str]:
    """Which token each id is, however the file is laid out. Empty without a tokenizer."""
    try:
        tokenizer = read_json(folder / "tokenizer.json")
        vocabulary = tokenizer["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram: (token, score) in the order of their ids
            tokens = {index: entry[0] for index, entry in enumerate(vocabulary)}
        else:
            tokens = {index: token for token, index in vocabulary.items()}
        return tokens | {each["id"]: each["content"] for each in tokenizer.get("added_tokens", ())}
    except (SetupError, KeyError, TypeError, AttributeError):  # whoever loads it reports that
        return {}
