"""A model's folder: its config, and its weights' files, read one tensor at a time."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import read_json
from kvrelay.models.pickle_file import PickleFile
from kvrelay.models.tensor_file import FLOATS, Entry, TensorFile
from kvrelay.models.vision.tower_folder import HELD_TOWER, tower_folder

_DTYPE_FIELDS = ("dtype", "torch_dtype")


def stored_dtype(config: dict[str, Any]) -> torch.dtype:
    """The 16-bit type that loses least of the checkpoint."""
    nested = [config, text] if isinstance(text := config.get("text_config"), dict) else [config]
    stored = next(filter(None, (c.get(key) for c in nested for key in _DTYPE_FIELDS)), None)
    # Some Gemmas are published in float32, and their activations outgrow float16.
    needs_range = stored == "float32" and str(config.get("model_type")).startswith("gemma")
    return torch.bfloat16 if stored == "bfloat16" or needs_range else torch.float16


def check_finite(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if not torch.stack(torch.aminmax(tensor)).to(dtype).isfinite().all():
        kind = str(dtype).removeprefix("torch.")
        raise SetupError(f"The tensor {name} holds NaN, infinity or a value too large for {kind}.")


class Checkpoint:
    """After `content_hash`, a tensor whose bytes have changed is refused."""

    def __init__(self, folder: Path, finite_in: torch.dtype | None = None) -> None:
        """With `finite_in`, so is a tensor that is not finite in that type."""
        self._finite_in = finite_in
        self._files = _open_files(folder)
        self._file_of = {name: file for file in self._files for name in file.entries}
        self._unread = set(self._file_of)
        self._renamed: dict[str, str] = {}  # where a file has another name for a tensor
        holds_tower = any(name.startswith(HELD_TOWER) for name in self._file_of)
        if not holds_tower and (tower := tower_folder(folder, weights=True)):
            self._add(tower, HELD_TOWER)
        self._passed_over: set[str] = set()
        self._in_memory: PickleFile | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    @property
    def looks_unchanged(self) -> bool:
        return all(file.looks_unchanged for file in self._files)

    def entry(self, name: str) -> Entry:
        if name not in self._file_of:
            raise SetupError(f"The checkpoint lacks the tensor {name}: download it again.")
        return self._file_of[name].entries[self._renamed.get(name, name)]

    def read(self, name: str, *shape: int, stored_as: str | None = None) -> Tensor:
        """Floats, unless `stored_as` names a type of quantized codes, as safetensors does."""
        self.entry(name)
        file = self._file_of[name]
        if isinstance(file, PickleFile) and file is not self._in_memory:
            self.release()
            self._in_memory = file
        tensor = file.read(self._renamed.get(name, name), stored_as)
        if tensor.shape != shape:
            raise SetupError(
                f"The tensor {name} is {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}: use the config that belongs to these weights."
            )
        if self._finite_in and not stored_as:
            check_finite(name, tensor, self._finite_in)
        self._unread.discard(name)
        return tensor

    def read_all(self) -> dict[str, Tensor]:
        """Those of floats: the others can only be buffers, such as masks."""
        entries = {name: self.entry(name) for name in self._file_of}
        floats = {name: entry for name, entry in entries.items() if entry.dtype in FLOATS}
        tensors = {name: self.read(name, *entry.shape) for name, entry in floats.items()}
        self.release()
        return tensors

    def release(self) -> None:
        """After a round of reads, so that no file stays in memory."""
        if self._in_memory:
            self._in_memory.release()
        self._in_memory = None

    def pass_over(self, prefix: str) -> None:
        """`prefix` is a module and a dot. A large mixture has thousands, so this only notes it."""
        self._passed_over.add(prefix)
        self._unread.discard(prefix.removesuffix("."))  # a parameter outside any module

    def check_all_read(self, ignored: tuple[str, ...], patterns: tuple[str, ...] = ()) -> None:
        """A tensor that nothing read is arithmetic that the decoder would silently leave out."""
        unread = sorted(
            name
            for name in self._unread
            if self._passed_over.isdisjoint(name[: dot.end()] for dot in re.finditer(r"\.", name))
            if not (name.endswith(ignored) or any(re.search(each, name) for each in patterns))
        )
        if unread:
            raise SetupError(
                f"The checkpoint has {len(unread)} tensors that config.json does not account for, "
                f"such as {unread[0]!r:.200}: use the config that belongs to these weights."
            )

    def content_hash(self) -> str:
        return hashlib.sha256("".join(file.sha256() for file in self._files).encode()).hexdigest()

    def _add(self, folder: Path, prefix: str) -> None:
        """Another model's tensors, which need not all be read."""
        for file in _open_files(folder):
            self._files.append(file)
            self._file_of |= {prefix + name: file for name in file.entries}
            self._renamed |= {prefix + name: name for name in file.entries}


def _open_files(folder: Path) -> list[TensorFile | PickleFile]:
    is_pickled = any(folder.glob("pytorch_model*.bin")) and not any(
        folder.glob("model*.safetensors")
    )
    single = "pytorch_model.bin" if is_pickled else "model.safetensors"
    kind = PickleFile if is_pickled else TensorFile
    return [kind(folder / name) for name in _file_names(folder, single)]


def _file_names(folder: Path, single: str) -> list[str]:
    has_single = (folder / single).exists()
    if (index := folder / f"{single}.index.json").exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict):
            raise SetupError(f"{index} has no weight_map: repair or download it.")
        shards = sorted(set(map(str, files.values())))
        is_left_over = has_single and not any((folder / name).exists() for name in shards)
        return [single] if is_left_over else shards
    by_autogptq = [file.name for file in folder.glob("gptq_model*.safetensors")]
    return by_autogptq if len(by_autogptq) == 1 and not has_single else [single]
