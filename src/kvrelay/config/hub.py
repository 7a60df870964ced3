"""Finds a model's files: in a folder, or in the Hugging Face cache after downloading them."""

import errno
import fnmatch
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.errors import SetupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ["model*.safetensors", "gptq_model*.safetensors"]
_PICKLED_FILES = ["pytorch_model*.bin"]
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
# All but the numbered ones, such as 1_Pooling, where sentence-transformers keeps its settings.
_SUBFOLDERS = ["[!0-9]*/*", "*/*/*"]
_ANSWER_SECONDS = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def model_folder(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds `model`. Without `weights`, a hub model's are not downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        if weights and not (path / "config.json").exists():
            raise SetupError(f"{model!r} has no config.json: pass a model's folder as --model.")
        return path
    if path.exists() or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model!r} is not a folder: pass the one that holds config.json.")
    folder = _fetch(model, revision, _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES)
    # Many models hold their weights in both formats.
    has_safetensors = any(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))
    if weights and not has_safetensors and (folder / "config.json").exists():
        return _fetch(model, revision, _SMALL_FILES + _PICKLED_FILES)
    return folder


def adapter_folder(adapter: str) -> Path:
    """The folder that holds a PEFT adapter, given as a folder or a hub name."""
    path = Path(adapter).expanduser()
    if not (path.exists() or adapter.startswith(("/", ".", "~"))):
        path = _fetch(adapter, None, _ADAPTER_FILES)
    if not (path / "adapter_config.json").is_file():
        raise SetupError(f"{adapter!r} is not a folder with an adapter_config.json.")
    return path


def discard_partial_downloads() -> None:
    """Just before this process ends: the hub never resumes a partial file, so it would stay.

    Only this process's own, since others may be downloading into the same cache.
    """
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if (file := descriptor.readlink()).suffix == ".incomplete":
                file.unlink()


def _fetch(model: str, revision: str | None, patterns: list[str]) -> Path:
    # Workers under `serve` are handed a folder, and need not pay for this import.
    from huggingface_hub import (
        errors,
        hf_hub_download,
        list_repo_files,
        model_info,
        snapshot_download,
    )

    unreachable, files = None, []
    try:
        # snapshot_download would wait for ever on a silent network, even with every file cached.
        model_info(model, revision=revision, timeout=_ANSWER_SECONDS)
        files = list_repo_files(model, revision=revision)
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model!r} has no revision {revision!r}: check --revision.") from error
    except Exception as error:  # the HTTP library's errors share no base with the hub's
        unreachable = error
    wanted = [x for pattern in patterns for x in fnmatch.filter(files, pattern) if "/" not in x]
    try:
        with _exiting_on_signals():
            commit = revision
            if first := min(wanted, default=None):
                # As in transformers, a file settles the commit: a mirror's model info, which
                # snapshot_download would ask, can name one that the mirror does not hold.
                commit = Path(hf_hub_download(model, first, revision=revision)).parent.name
            folder = snapshot_download(
                model,
                revision=commit,
                allow_patterns=patterns,
                ignore_patterns=_SUBFOLDERS,
                local_files_only=unreachable is not None,
            )
    except Exception as error:
        cause = unreachable or error
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            raise SetupError(
                f"Model {model!r} could not be saved ({cause.strerror}): set HF_HOME to a "
                "writable folder with enough room."
            ) from error
        suspects = "the name, --revision" if revision else "the name"
        raise SetupError(
            f"Model {model!r} is not a folder and could not be fetched from Hugging Face "
            f"({type(cause).__name__}): check {suspects} and the network, and "
            "set HF_TOKEN if it is gated or private."
        ) from error
    return Path(folder)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """A KeyboardInterrupt would wait for the download threads to finish their files."""
    defaults = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
    }
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [x for x in defaults if is_main and signal.getsignal(x) is defaults[x]]
    before = {number: signal.signal(number, _abandon_downloads) for number in unhandled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _abandon_downloads(signal_number: int, _frame: object) -> None:
    discard_partial_downloads()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
