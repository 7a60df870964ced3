"""The best that this machine was seen to do, with none of kvrelay's kernels."""

import ctypes
import itertools
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from kvrelay.kernels.memory import mapped_bytes

_STREAMS, _LINES_AHEAD = (1, 4, 8), (0, 32, 128)
_LEAST_BYTES = 256 << 20
_PRODUCTS = ((512, 1024, 4096), (2048, 2048, 2048))  # rows, inputs, outputs


class BandwidthProbe:
    """Reads huge pages on every thread, in the best of several ways to stream and prefetch.

    A virtual machine's bandwidth may halve as its host moves its cores, so call this beside each
    step that it is to be compared with.
    """

    def __init__(self, threads: int, repeats: int) -> None:
        self._memory = mapped_bytes(max(_LEAST_BYTES, 4 * _last_cache_bytes())).fill_(1)
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        with tempfile.TemporaryDirectory() as folder:
            self._readers = {streams: _reader(Path(folder), streams) for streams in _STREAMS}
        self.best = 0.0
        ways = list(itertools.product(_STREAMS, _LINES_AHEAD))
        rounds = [{way: self._read(*way) for way in ways} for _ in range(repeats)]
        self._way = max(ways, key=lambda way: statistics.median(each[way] for each in rounds))

    def __call__(self) -> float:
        """Bytes a second, just now."""
        return self._read(*self._way)

    def _read(self, streams: int, ahead: int) -> float:
        part = len(self._memory) // self._threads // 64
        lines = part // streams - 17  # so that streams share no cache sets
        starts = [self._memory.data_ptr() + 64 * part * each for each in range(self._threads)]
        read, started = self._readers[streams], time.perf_counter()
        for each in [self._pool.submit(read, start, lines, ahead) for start in starts]:
            each.result()
        rate = 64 * lines * streams * self._threads / (time.perf_counter() - started)
        self.best = max(self.best, rate)
        return rate


def matmul_type() -> torch.dtype:
    features = set(Path("/proc/cpuinfo").read_text().split())
    return torch.bfloat16 if features & {"avx512_bf16", "amx_bf16", "bf16"} else torch.float32


def matmul_rate(threads: int, repeats: int) -> float:
    """torch's best FLOP/s, over shapes that suit it and both layouts of the weights."""
    before, best = torch.get_num_threads(), 0.0
    torch.set_num_threads(threads)
    for rows, inputs, outputs in _PRODUCTS:
        x, weights = (torch.randn(each, inputs).to(matmul_type()) for each in (rows, outputs))
        for matrix, _ in itertools.product((weights.T, weights.T.contiguous()), range(repeats)):
            started = time.perf_counter()
            torch.mm(x, matrix)
            best = max(best, 2 * rows * inputs * outputs / (time.perf_counter() - started))
    torch.set_num_threads(before)
    return best


def _reader(folder: Path, streams: int) -> Callable[[int, int, int], int]:
    library, compiler = folder / f"{streams}.so", shlex.split(os.environ.get("CC") or "cc")
    flags = ["-O3", "-march=native", "-fPIC", "-shared", f"-DSTREAMS={streams}"]
    subprocess.check_call([*compiler, *flags, Path(__file__).parent / "bandwidth.c", "-o", library])
    read = ctypes.CDLL(str(library)).read_all
    read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return read


def _last_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(each.read_text().strip().rstrip("K")) << 10 for each in sizes), default=0)
