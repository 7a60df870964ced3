"""Finds a model's files: in a folder, or in the Hugging Face cache after downloading them."""

from pathlib import Path

from kvrelay.errors import SetupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ["model*.safetensors"]


def model_folder(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds `model`. Without `weights`, a hub model's are not downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        if weights and not (path / "config.json").exists():
            raise SetupError(f"{model!r} has no config.json: pass a model's folder as --model.")
        return path
    if path.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model!r} is not a folder: pass the one that holds config.json.")

    # Workers under `serve` are handed a folder, and need not pay for this import.
    from huggingface_hub import errors, snapshot_download

    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model!r} has no revision {revision!r}: check --revision.") from error
    except (OSError, errors.HFValidationError) as error:
        raise SetupError(
            f"Model {model!r} is not a folder and could not be fetched from Hugging Face "
            f"({type(error).__name__}): check the name and the network, and set HF_TOKEN if it "
            "is gated or private."
        ) from error
