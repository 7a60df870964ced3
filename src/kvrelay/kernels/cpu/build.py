"""Compiles the C kernels for this CPU on first use, and caches the result."""

import fcntl
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from kvrelay.errors import SetupError

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
# Without contraction, the order and the rounding of every sum are as written.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-shared"]
_COMPILE_SECONDS = 300


def compiled_library(defines: list[str]) -> Path:
    tuning = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    flags = [*FLAGS, tuning, *(f"-D{name}" for name in defines)]
    digest = hashlib.sha256(repr((flags, _cpu_features())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = _cache_folder() / f"cpu-{digest.hexdigest()[:24]}.so"
    if library.exists():
        return library
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers start together; one compiles for all
        if not library.exists():
            _compile(flags, library)
    return library


def _compile(flags: list[str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise SetupError(
            f"The cpu back end needs a C compiler, and {compiler[0]!r} was not found: install "
            "gcc or clang (for example `apt install gcc`), or name one in CC."
        )
    log.info("Compiling the CPU kernels for this machine, once.")
    partial = library.with_suffix(".partial")
    sources = map(str, SOURCES.glob("*.c"))
    command = [*compiler, *flags, *sources, "-o", str(partial), "-pthread", "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
    if result.returncode:
        report = library.with_suffix(".log")
        report.write_text(result.stderr)
        raise SetupError(
            f"{compiler[0]} could not build the cpu back end (see {report}): install a recent gcc "
            "or clang with the C library's headers, and name it in CC."
        )
    partial.replace(library)


def _cpu_features() -> str:
    """Machines may share a home folder, and must not share each other's builds."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass  # a read-only home, as in many containers
    return Path(tempfile.mkdtemp(prefix="kvrelay-"))
