"""A model's folder: its config, and its safetensors files, read one tensor at a time."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import read_json

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


def stored_dtype(config: dict[str, Any]) -> torch.dtype:
    """The 16-bit type that loses least of the checkpoint."""
    stored = config.get("dtype") or config.get("torch_dtype")
    return torch.bfloat16 if stored == "bfloat16" else torch.float16


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if (folder / _SHARD_INDEX).exists():
            shards = set(read_json(folder / _SHARD_INDEX).get("weight_map", {}).values())
            self._files = [folder / name for name in sorted(shards)]
        else:
            self._files = [folder / _SINGLE_FILE]
        self._file_of = {name: file for file in self._files for name in _tensor_names(file)}
        self._unread = set(self._file_of)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._file_of:
            raise SetupError(f"The checkpoint lacks the tensor {name}: download it again.")
        # Opened for each tensor, so that the file's pages leave this process as they are packed.
        with safe_open(self._file_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(
                f"The tensor {name} is {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}: use the config that belongs to these weights."
            )
        self._unread.discard(name)
        return tensor

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        """A tensor that nothing read is arithmetic that the decoder would silently leave out."""
        if unread := sorted(name for name in self._unread if not name.endswith(ignored)):
            raise SetupError(
                f"The checkpoint has {len(unread)} tensors that config.json does not account for, "
                f"such as {unread[0]}: use the config that belongs to these weights."
            )

    def content_hash(self) -> str:
        return hashlib.sha256("".join(map(_sha256, self._files)).encode()).hexdigest()


def _sha256(file: Path) -> str:
    target = file.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub cache names large files by this very hash
    with target.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _tensor_names(file: Path) -> list[str]:
    if not file.exists():
        raise SetupError(f"{file} is missing: the model needs its weights as safetensors.")
    try:
        with safe_open(file, "pt") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} cannot be read ({error}): download it again.") from error
