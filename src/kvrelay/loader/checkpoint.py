"""The weight files in a model's folder, read one tensor at a time."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvrelay.config.encoder_folder import ORIGINAL_ENCODER_PREFIX, encoder_folder
from kvrelay.config.hf_config import read_json
from kvrelay.errors import SetupError
from kvrelay.loader.weight_files import FLOATS, PickleFile, SafetensorsFile, TensorInfo, WeightFile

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
        """With `finite_in`, a tensor that is not finite in that type is refused too."""
        self.folder = folder
        self._finite_in = finite_in
        self._files = _open_files(folder)
        self._file_of = {name: file for file in self._files for name in file.tensors}
        self._unread = set(self._file_of)
        self._renamed: dict[str, str] = {}  # where a file has another name for a tensor
        holds_encoder = any(name.startswith(ORIGINAL_ENCODER_PREFIX) for name in self._file_of)
        if not holds_encoder and (encoder := encoder_folder(folder, weights=True)):
            self._add(encoder, ORIGINAL_ENCODER_PREFIX)
        self._skipped: set[str] = set()
        self._in_memory: PickleFile | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    @property
    def looks_unchanged(self) -> bool:
        return all(file.looks_unchanged for file in self._files)

    def info(self, name: str) -> TensorInfo:
        if name not in self._file_of:
            raise SetupError(f"The checkpoint lacks the tensor {name}: download it again.")
        return self._file_of[name].tensors[self._renamed.get(name, name)]

    def read(self, name: str, *shape: int, stored_as: str | None = None) -> Tensor:
        """Floats, unless `stored_as` names a type of quantized codes, as safetensors does."""
        self.info(name)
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
        """Only the tensors of floats: the others can only be buffers, such as masks."""
        floats = (name for name in self._file_of if self.info(name).dtype in FLOATS)
        tensors = {name: self.read(name, *self.info(name).shape) for name in floats}
        self.release()
        return tensors

    def release(self) -> None:
        """After a round of reads, so that no file stays in memory."""
        if self._in_memory:
            self._in_memory.release()
        self._in_memory = None

    def skip(self, prefix: str) -> None:
        """Do not expect a read of what is under `prefix`, which is a module and a dot."""
        self._skipped.add(prefix)  # matched later, at once: a large MoE model skips thousands
        self._unread.discard(prefix.removesuffix("."))  # a parameter outside any module

    def check_all_read(self, ignored: tuple[str, ...], patterns: tuple[str, ...]) -> None:
        """A tensor that nothing read is arithmetic that the decoder would silently leave out."""
        unread = sorted(
            name
            for name in self._unread
            if self._skipped.isdisjoint(name[: dot.end()] for dot in re.finditer(r"\.", name))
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
            self._file_of |= {prefix + name: file for name in file.tensors}
            self._renamed |= {prefix + name: name for name in file.tensors}


def _open_files(folder: Path) -> list[WeightFile]:
    is_pickled = any(folder.glob("pytorch_model*.bin")) and not any(
        folder.glob("model*.safetensors")
    )
    single = "pytorch_model.bin" if is_pickled else "model.safetensors"
    kind = PickleFile if is_pickled else SafetensorsFile
    return [kind(folder / name) for name in _file_names(folder, single)]


def _file_names(folder: Path, single: str) -> list[str]:
    has_single = (folder / single).exists()
    if (index := folder / f"{single}.index.json").exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict):
            raise SetupError(f"{index} has no weight_map: repair or download it.")
        shards = sorted(set(map(str, files.values())))
        # As in transformers, a whole file wins over shards that an earlier save left behind.
        return [single] if has_single and single not in shards else shards
    by_autogptq = [file.name for file in folder.glob("gptq_model*.safetensors")]
    return by_autogptq if len(by_autogptq) == 1 and not has_single else [single]
