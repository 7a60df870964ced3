"""Hands recurrent layers to recurrent.c."""

import ctypes
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.cpu.library import declare
from kvrelay.kernels.recurrent import Convolution, Recurrence, RecurrentKernels, StateCells

_ARGUMENT_COUNTS = {"convolve": (5, 4, 0), "scan": (7, 5, 2)}


class States(ctypes.Structure):
    _fields_ = (
        ("memory", c_void_p),
        ("page_items", c_int64),
        ("cells", c_void_p),
        ("pages", c_void_p),
        ("moves", c_void_p),
        ("row_starts", c_void_p),
        ("sequences", c_int),
        ("cell_count", c_int),
    )


class CpuRecurrent(RecurrentKernels):
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._c = kernels.library
        declare(self._c, _ARGUMENT_COUNTS)

    def convolve(
        self, x: Tensor, how: Convolution, state: StateCells, batch: ForwardBatch, gated: bool
    ) -> Tensor:
        (rows, width), (taps, channels) = x.shape, how.weights.shape
        out, states = self._kernels.empty(rows, channels), _describe(state, batch)
        self._kernels.call(self._c.convolve, out, x, *how, states, width, channels, taps, gated)
        return out

    def scan(
        self, qkv: Tensor, x: Tensor, how: Recurrence, state: StateCells, batch: ForwardBatch
    ) -> Tensor:
        (rows, width), heads = x.shape, len(how.rates)
        out = self._kernels.empty(rows, heads * how.value_dim)
        pointers = (out, qkv, x, how.rates, how.step_bias, how.skip, _describe(state, batch))
        sizes = (width, heads, how.key_heads, how.key_dim, how.value_dim)
        self._kernels.call(self._c.scan, *pointers, *sizes, *how.step_limits)
        return out


def _describe(state: StateCells, batch: ForwardBatch) -> Any:
    assert batch.states
    arrays = (each.data_ptr() for each in (state.cells, *batch.states, batch.row_starts))
    sizes = len(batch.kv_lengths), len(state.cells)
    return ctypes.byref(States(state.memory.data_ptr(), state.memory.stride(0), *arrays, *sizes))
