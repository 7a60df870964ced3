"""A file of weights, as safetensors or as a pickle, which a trainer may overwrite at any moment."""

import contextlib
import hashlib
import json
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import SetupError

# By their names in safetensors. `CODES` are the types of quantized values.
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CODES = {"I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}
_DTYPES = FLOATS | CODES | {"I64": torch.int64}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_BLOCK_BYTES = 1 << 20


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class WeightFile(ABC):
    """Once it has been hashed, `read` gives the bytes that were hashed or raises `SetupError`."""

    tensors: dict[str, TensorInfo]

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise SetupError(f"{path} is missing: save or download it again.")
        self._name, self._path = path, path.resolve()
        self._stamp = _file_stamp(path)

    @property
    def looks_unchanged(self) -> bool:
        return self._stamp == _file_stamp(self._name)

    def read(self, name: str, stored_as: str | None = None) -> Tensor:
        """Floats, unless `stored_as` names one of `CODES`, or I64."""
        dtype, shape = self.tensors[name]
        if dtype not in ((stored_as,) if stored_as else FLOATS):
            raise SetupError(
                f"The tensor {name!r:.200} is {dtype!r:.20} {list(shape)!r:.60}: it must hold "
                f"{stored_as or 'floats of 16 bits or more'}."
            )
        return self._read(name)

    def sha256(self) -> str:
        if known := _hub_hash(self._name):
            return known
        digest = self._hash()
        if not self.looks_unchanged:
            raise SetupError(f"{self._name} is being written: try again when it is complete.")
        return digest

    @abstractmethod
    def _read(self, name: str) -> Tensor: ...

    @abstractmethod
    def _hash(self) -> str:
        """Also records what `_read` needs to notice a change."""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        try:
            with self._path.open("rb") as file:
                yield file
        except OSError as error:
            raise SetupError(
                f"{self._name} cannot be read ({error}): save or download it again."
            ) from error


class SafetensorsFile(WeightFile):
    """The library checks the header, and the tensors are read here, because as of 0.8:

    - it maps the header even with `backend="pread"`, so a truncation kills the process with SIGBUS;
    - it holds the GIL while it reads a tensor, which would stall the steps during a weight update.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened() as file, open(os.memfd_create("header"), "wb", buffering=0) as copy:
            length = file.read(8)
            self._header = length + file.read(
                min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES)
            )
            copy.write(self._header)
            copy.truncate(file.seek(0, os.SEEK_END))  # sparse: the tensors take no memory
            try:
                with safe_open(f"/proc/self/fd/{copy.fileno()}", "numpy") as checked:
                    names = checked.offset_keys()
                header = json.loads(self._header[8:])
                self._spans = {name: range(*header[name]["data_offsets"]) for name in names}
            except (SafetensorError, TypeError) as error:  # it also takes a list for an entry
                raise SetupError(
                    f"{path} is cut off, damaged or not in the safetensors format "
                    f"({error!s:.200}): save or download it again."
                ) from error
        self.tensors = {n: TensorInfo(header[n]["dtype"], tuple(header[n]["shape"])) for n in names}
        self._checksums: dict[str, int] = {}

    def _read(self, name: str) -> Tensor:
        if not (span := self._spans[name]):
            raise SetupError(f"The tensor {name!r:.200} is empty.")
        content = torch.empty(len(span), dtype=torch.uint8)
        buffer = content.numpy().data
        with self._opened() as file:
            file.seek(len(self._header) + span.start)
            is_whole = file.readinto(buffer) == len(buffer)
        # A file whose hash came from its name in the hub's cache has no checksums.
        is_same = (
            self._checksums[name] == zlib.crc32(buffer) if self._checksums else self.looks_unchanged
        )
        if not (is_whole and is_same):
            raise SetupError(f"{self._name} has changed since it was hashed.")
        dtype, shape = self.tensors[name]
        return content.view(_DTYPES[dtype]).view(shape)

    def _hash(self) -> str:
        digest, checksums = hashlib.sha256(self._header), dict.fromkeys(self._spans, 0)
        with self._opened() as file:
            file.seek(len(self._header))
            for name, span in self._spans.items():  # in the file's order, with no gaps
                for start in span[::_BLOCK_BYTES]:
                    block = file.read(size := min(_BLOCK_BYTES, span.stop - start))
                    if len(block) < size:
                        raise SetupError(f"{self._name} is cut off: save or download it again.")
                    digest.update(block)
                    checksums[name] = zlib.crc32(block, checksums[name])
        self._checksums = checksums
        return digest.hexdigest()


class PickleFile(WeightFile):
    """A `pytorch_model.bin`. Only its tensors are unpickled: no code in it is run.

    A pickle can only be read whole, so it stays in memory until `release`.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._hashed = ""
        self._loaded: dict[str, Tensor] | None = None
        names = {dtype: name for name, dtype in _DTYPES.items()}
        self.tensors = {
            name: TensorInfo(names.get(each.dtype, str(each.dtype)), each.shape)
            for name, each in self._load("meta").items()
        }

    def release(self) -> None:
        self._loaded = None

    def _read(self, name: str) -> Tensor:
        if self._loaded is None:
            self._loaded = self._load("cpu")
        return self._loaded[name].detach()

    def _hash(self) -> str:
        self._hashed = self._digest()
        return self._hashed

    def _digest(self) -> str:
        with self._opened() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _load(self, device: str) -> dict[str, Tensor]:
        try:
            content = torch.load(self._path, map_location=device, weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise SetupError(
                f"{self._name} is cut off, damaged or holds more than tensors "
                f"({type(error).__name__}): save or download it again."
            ) from error
        if not (self._hashed == self._digest() if self._hashed else self.looks_unchanged):
            raise SetupError(f"{self._name} has changed since it was hashed.")
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and isinstance(each, Tensor) for name, each in content.items()
        ):
            raise SetupError(f"{self._name} must hold only tensors by name, as a state_dict does.")
        return content


def _file_stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hub_hash(path: Path) -> str | None:
    """The hub cache names large files by their SHA-256, and links to each once it is complete.

    One that is newer than its link may have been overwritten, and keeps its name all the same.
    """
    blob = path.resolve()
    if not (blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)):
        return None
    try:
        link, file = path.lstat(), blob.stat()
    except OSError:
        return None
    is_untouched = file.st_mtime_ns <= link.st_mtime_ns and file.st_ctime_ns <= link.st_ctime_ns
    return blob.name if is_untouched and path.is_symlink() else None
