"""Paged attention: which launches of the `flash` kernels serve a step, and with what tiles.

Everything here follows from shapes and `ForwardBatch.max_rows`, so a graph can capture a step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.triton import flash
from kvrelay.kernels.triton.kv_format import readable

FEW_ROWS = 16  # in each sequence, as in a verify step: too few tiles to fill the GPU unsplit
_USUAL_FEW_ROWS = 8
_SMALLEST_DOT = 16
_DECODE_PROGRAMS = 1024  # a few waves on 108 to 132 multiprocessors
_FEWEST_DECODE_SPLITS = 2  # even in a full batch, a long sequence would finish last by far
_MAX_DECODE_SPLITS = 32
_INVARIANT_SPLITS = 4  # prompt rows pay for these too, in float32 results to write and merge


class _Tile(NamedTuple):
    lanes: int
    keys: int
    warps: int
    # Keys are two loads deep, behind their page numbers, and Triton shares the stages out between
    # the two. Five is the fewest that keeps a block in flight while another is being multiplied.
    stages: int = 5


class _Tiles(NamedTuple):
    prefill: _Tile
    decode: _Tile
    invariant: _Tile


# Sized to stay in registers. Up to heads of 256, only Hopper's need more shared memory than the
# 99 KB of sm_86.
_HOPPER = _Tiles(_Tile(128, 64, 8), _Tile(16, 64, 4), _Tile(64, 64, 4))
_HOPPER_WIDE_HEADS = _Tiles(_Tile(128, 32, 8), _Tile(16, 32, 4), _Tile(64, 32, 8))
_AMPERE = _Tiles(_Tile(128, 64, 8), _Tile(16, 64, 4), _Tile(64, 32, 4))
_AMPERE_FP8 = _Tiles(_Tile(128, 32, 8), _Tile(16, 64, 4), _Tile(64, 32, 4))
_AMPERE_WIDE_HEADS = _Tiles(_Tile(64, 16, 4), _Tile(16, 32, 4), _Tile(32, 32, 4))
_WIDEST_HEADS = _Tiles(_Tile(32, 16, 8), _Tile(16, 16, 4), _Tile(32, 16, 8))  # over 256
_FLOAT32_WIDEST_HEADS = _Tiles(_Tile(16, 16, 8, 1), _Tile(16, 16, 8, 1), _Tile(16, 16, 8, 1))
_FLOAT32 = _Tiles(_Tile(32, 32, 8, 1), _Tile(16, 32, 8, 1), _Tile(32, 32, 8, 1))


@dataclass(frozen=True, slots=True)
class PagedAttention:
    """One layer's attention for one step. The arguments are those of `Kernels.attention`."""

    queries: Tensor
    kv: Tensor
    batch: ForwardBatch
    scale: float
    window: int | None
    soft_cap: float | None
    capability: int
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    is_chunked: bool = False
    lookahead: Tensor | None = None

    def fastest(self) -> Tensor:
        """Tall tiles for prompt chunks, and many splits of the keys for decode and verify rows."""
        output = torch.empty_like(self.queries)
        rows, max_rows = output.shape[0], self.batch.max_rows
        # `fewest_tiles` leaves out sequences with no rows, which only the device can count.
        if 1 < max_rows <= FEW_ROWS:
            serves, tile = flash.ANY_ROWS, self._verify_tile
            fewest_tiles = triton.cdiv(rows, min(max_rows, self._lanes(tile) // self._group))
        else:
            if max_rows > 1:
                self._attend(flash.SEVERAL_ROWS, self._tiles.prefill, output, None)
            serves, tile = flash.ONE_ROW, self._tiles.decode
            fewest_tiles = min(rows, self._sequences)
        splits = self._decode_splits(tile, fewest_tiles)
        self._split_and_merge(serves, tile, splits, _MAX_DECODE_SPLITS, output)
        return output

    def invariant(self) -> Tensor:
        """Every row goes through the same two compiled kernels, with the same splits."""
        output = torch.empty_like(self.queries)
        self._split_and_merge(
            flash.ANY_ROWS, self._tiles.invariant, _INVARIANT_SPLITS, _INVARIANT_SPLITS, output
        )
        return output

    def _decode_splits(self, tile: _Tile, tiles: int) -> int:
        _, kv_heads, _, page_size, _ = self.kv.shape
        to_fill_the_gpu = _DECODE_PROGRAMS // (tiles * kv_heads)
        max_blocks = triton.cdiv(self.batch.pages.shape[0] * page_size, tile.keys)
        splits: int = min(to_fill_the_gpu, max_blocks, _MAX_DECODE_SPLITS)
        return max(splits, _FEWEST_DECODE_SPLITS)

    def _split_and_merge(
        self, serves: tl.constexpr, tile: _Tile, splits: int, max_splits: int, output: Tensor
    ) -> None:
        entries = self._sequences if serves is flash.ONE_ROW else output.shape[0]
        dim = self.kv.shape[-1]
        heads = output.shape[1] // dim
        results = output.new_empty(entries, heads, splits, dim, dtype=torch.float32)
        log_totals = results.new_empty(entries, heads, splits)
        self._attend(serves, tile, results, log_totals)

        block_heads = _MAX_DECODE_SPLITS // max_splits
        flash.merge[(entries, triton.cdiv(heads, block_heads))](
            results,
            log_totals,
            output,
            self.batch.row_starts,
            splits,
            SERVES=serves,
            HEADS=heads,
            DIM=dim,
            PADDED_DIM=self._padded_dim,
            MAX_SPLITS=max_splits,
            BLOCK_HEADS=block_heads,
            num_warps=4,
        )

    def _attend(
        self, serves: tl.constexpr, tile: _Tile, results: Tensor, log_totals: Tensor | None
    ) -> None:
        _, kv_heads, _, page_size, dim = self.kv.shape
        rows, group, lanes = self.queries.shape[0], self._group, self._lanes(tile)
        tiles = self._sequences
        if serves is not flash.ONE_ROW:
            tiles += rows // (lanes // group)
        splits = 1 if log_totals is None else log_totals.shape[-1]
        flash.attend[(tiles * kv_heads, splits)](
            self.queries,
            readable(self.kv, self.capability),
            results,
            log_totals,
            self.batch.row_starts,
            self.batch.kv_lengths,
            self.batch.page_starts,
            self.batch.pages,
            self.slopes,
            self.sinks,
            self.lookahead,
            self._sequences,
            SERVES=serves,
            SCALE=self.scale,
            WINDOW=self.window,
            IS_CHUNKED=self.is_chunked,
            FIRST_KEY=self.batch.first_key,
            SOFT_CAP=self.soft_cap,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PADDED_DIM=self._padded_dim,
            PAGE_SIZE=page_size,
            PAGE_STRIDE=self.kv.stride(0),
            HEAD_STRIDE=self.kv.stride(1),
            LANES=lanes,
            BLOCK_KEYS=tile.keys,
            # Elsewhere a branch between the two products hides from the compiler that one feeds
            # the other, and it then passes the weights from warp to warp through shared memory.
            ALWAYS_MASK=not self._on_hopper,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _lanes(self, tile: _Tile) -> int:
        padded_group: int = triton.next_power_of_2(self._group)
        return max(tile.lanes, padded_group)

    @property
    def _verify_tile(self) -> _Tile:
        """By the group and not by `max_rows`, so that every draft length has the same kernel."""
        tiles = self._tiles
        fits = _USUAL_FEW_ROWS * self._group <= tiles.decode.lanes
        return tiles.decode if fits else tiles.invariant

    @property
    def _group(self) -> int:
        _, kv_heads, _, _, dim = self.kv.shape
        return self.queries.shape[1] // (kv_heads * dim)

    @property
    def _tiles(self) -> _Tiles:
        if self.queries.dtype == torch.float32:
            return _FLOAT32_WIDEST_HEADS if self._padded_dim > 256 else _FLOAT32
        if self._padded_dim > 256:
            return _WIDEST_HEADS
        if self._padded_dim > 128:
            return _HOPPER_WIDE_HEADS if self._on_hopper else _AMPERE_WIDE_HEADS
        if self._on_hopper:
            return _HOPPER
        return _AMPERE_FP8 if self.kv.element_size() == 1 else _AMPERE

    @property
    def _on_hopper(self) -> bool:
        return self.capability == 90

    @property
    def _sequences(self) -> int:
        return self.batch.kv_lengths.shape[0]

    @property
    def _padded_dim(self) -> int:
        padded: int = triton.next_power_of_2(self.kv.shape[-1])
        return max(padded, _SMALLEST_DOT)
