"""What a router compares before it accepts a worker, read from a model's folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kvrelay.config.hf_config import read_config
from kvrelay.config.tokenizer_files import token_names
from kvrelay.errors import SetupError
from kvrelay.v1 import worker_pb2 as pb

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "vocab_size",
    # The same sizes, as other families name them.
    "n_layer",
    "num_layers",
    "n_embd",
    "n_head",
    "padded_vocab_size",
)


def architecture_of(folder: Path, overrides: str | None) -> str:
    """In words, so that a refusal can show it. Empty if the folder has no config."""
    config = _config(folder, overrides)
    if not (classes := config.get("architectures")):
        return ""
    sizes = ", ".join(f"{name} {config[name]}" for name in _SIZES if name in config)
    return f"{classes[0] if isinstance(classes, list) else classes} ({sizes})"


def model_flags(
    folder: Path,
    overrides: str | None,
    *,
    dummy_weights: bool,
    is_embedding: bool,
    language_model_only: bool,
) -> pb.ModelFlags:
    """Overrides count by what they change, however they are written."""
    stored = _config(folder)
    changes = {
        name: value
        for name, value in _config(folder, overrides).items()
        if name not in stored or _canonical(value) != _canonical(stored[name])
    }
    return pb.ModelFlags(
        dummy_weights=dummy_weights,
        overrides=_canonical(changes) if changes else "",
        is_embedding=is_embedding,
        language_model_only=language_model_only,
    )


def flags_in_words(flags: pb.ModelFlags) -> str:
    given = {
        "--load-format dummy": flags.dummy_weights,
        f"--json-model-override-args {flags.overrides!r:.500}": flags.overrides,
        "--is-embedding": flags.is_embedding,
        "--language-model-only": flags.language_model_only,
    }
    words = " ".join(flag for flag, is_given in given.items() if is_given)
    return words or (
        "no --load-format, --json-model-override-args, --is-embedding or --language-model-only"
    )


def tokenizer_id(folder: Path) -> str:
    """A hash of which token each id is. Empty without a tokenizer."""
    if not (tokens := token_names(folder)):
        return ""
    return hashlib.sha256(json.dumps(sorted(tokens.items())).encode()).hexdigest()[:16]


def _config(folder: Path, overrides: str | None = None) -> dict[str, Any]:
    """Empty if it is missing or broken: whoever needs its content reports that."""
    try:
        return read_config(folder, overrides)
    except SetupError:
        return {}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
