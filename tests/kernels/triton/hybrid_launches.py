"""The launches of recurrent layers and of sparse attention, for `cubins` to compile."""

import math

import torch

from kvrelay.kernels.batch import StateBatch
from kvrelay.kernels.extensions import indexer_kernels, latent_kernels, recurrent_kernels
from kvrelay.kernels.recurrent import Convolution, Recurrence, StateCells


def run_hybrids(kernels, step):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=kernels.device)

    def rows(width):
        return empty(step.rows, width, dtype=kernels.activation_dtype)

    def cells(count):
        return StateCells(empty(20_000, 49_152), empty(count, 2, dtype=torch.int32))

    batch, recurrent = step.batch(), kernels.extension(recurrent_kernels)
    batch.states = StateBatch(step.vector(9000), step.vector(5 * step.sequences).view(-1, 5))
    # Qwen3.5's gated delta net, Nemotron 3's Mamba-2, and LFM2's convolution.
    qkv = recurrent.convolve(rows(8192), Convolution(empty(4, 6144), None), cells(96), batch, False)
    delta = Recurrence(16, 128, 128, empty(16), empty(16), None, (0.0, math.inf))
    recurrent.scan(qkv, rows(32), delta, cells(128), batch)
    mamba = Recurrence(8, 128, 64, empty(64), empty(64), empty(64), (0.0, math.inf))
    recurrent.scan(qkv, rows(10304), mamba, cells(256), batch)
    recurrent.convolve(rows(6144), Convolution(empty(3, 2048), empty(2048)), cells(32), batch, True)

    # DeepSeek-V3.2, on one rank of eight.
    indexer, queries = kernels.extension(indexer_kernels), rows(64 * 128)
    keys, kv = (empty(20_000, 1, 1, 16, dim, dtype=kernels.kv_dtype) for dim in (128, 576))
    indexer.rotate_and_store(queries, rows(128), empty(8192, 64), keys, batch)
    batch.selected = indexer.select(queries, rows(64), keys, batch, 2048, 163_840)
    kernels.extension(latent_kernels).attention(rows(16 * 512), rows(16 * 64), kv, batch, 0.1)
