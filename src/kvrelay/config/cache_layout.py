"""Sorts a model's layers into cache groups, and places each layer's KV or state within pages.

A page is as large as one block of the full group. A window's block takes as many pages as its
layers fill, and a recurrent state is cut into cells that fill pages too.

Every page is divided into equal slices, which tensor-parallel ranks share out. So ranks of any
number can exchange pages slice by slice. With one group, a slice is a KV head.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.config.model_spec import NO_KV, DecoderSpec, KvShape
from kvrelay.config.recurrent_specs import StateShape
from kvrelay.core.cache_groups import CacheGroups, Window
from kvrelay.errors import SetupError

CELL_COLUMNS = 16  # a matrix is cut into `[key_dim, CELL_COLUMNS]` cells; mirrored in recurrent.c
STATE_ITEM_BYTES = 4
_MAX_CELL_CHANNELS = 64  # and a convolution's inputs into `[taps - 1, channels]` cells
_ALIGNMENT = 64
_LONGEST_WINDOW = 32_768  # few sequences would outgrow a longer one, so its layers are kept whole
_KEPT_SHARE = 1 / 8  # of the layers, if all have windows: routers find prefixes by the full group


class KvPlace(NamedTuple):
    shape: KvShape
    offset: int  # in bytes, within each of its heads' part of a page
    group: int | None = None  # which window, or None for the full group
    column: int = 0  # which of a block's pages


class Cells(NamedTuple):
    """One layer's run of equal cells, in each slice of a state's pages."""

    items: int  # in one cell
    first_page: int  # of the cells of this size, of all layers
    first: int
    per_slice: int


class StatePlace(NamedTuple):
    convolution: Cells
    matrices: Cells | None


@dataclass(frozen=True)
class CacheLayout:
    slices: int
    slice_bytes: int
    groups: CacheGroups
    places: tuple[KvPlace | StatePlace | None, ...]  # by layer

    @property
    def page_bytes(self) -> int:
        return self.slices * self.slice_bytes

    @property
    def full_layers(self) -> list[int]:
        places = enumerate(self.places)
        return [at for at, place in places if isinstance(place, KvPlace) and place.group is None]


def cache_layout(spec: DecoderSpec, page_size: int, item_bytes: int, ranks: int) -> CacheLayout:
    """`item_bytes` is the size of the KV dtype. States are always float32."""
    states = spec.state_shapes
    shapes = {at: shape for at in range(spec.layers) if (shape := spec.kv_shape(at)) != NO_KV}
    full, windows = _group_layers(spec, {at: x for at, x in shapes.items() if x.source is None})
    slices = page_slices(spec, ranks)

    def head_bytes(layer: int) -> int:
        return shapes[layer].planes * page_size * shapes[layer].dim * item_bytes

    def heads_in_slice(layer: int) -> int:
        return max(1, shapes[layer].heads // slices)

    places: dict[int, KvPlace | StatePlace] = {}
    offset = 0
    for layer in full:
        places[layer] = KvPlace(shapes[layer], offset)
        offset += head_bytes(layer)
    slice_bytes = offset * heads_in_slice(full[0])
    cells = {layer: _cell_sizes(shape, slices) for layer, shape in states.items()}
    if windows or states:  # any layer's block, and any cell, must fit in a page
        parts = [head_bytes(at) * heads_in_slice(at) for layers in windows for at in layers]
        parts += [items * STATE_ITEM_BYTES for each in cells.values() for items, _ in each]
        unit = _ALIGNMENT * math.lcm(*map(heads_in_slice, shapes))
        slice_bytes = -(-max(slice_bytes, *parts) // unit) * unit

    described = []
    for group, layers in enumerate(windows):
        column, offset, room = 0, 0, slice_bytes // heads_in_slice(layers[0])
        for layer in layers:
            if offset + head_bytes(layer) > room:
                column, offset = column + 1, 0
            places[layer] = KvPlace(shapes[layer], offset, group, column)
            offset += head_bytes(layer)
        described.append(Window(shapes[layer].window, shapes[layer].is_chunked, column + 1))
    places |= {at: places[shape.source] for at, shape in shapes.items() if shape.source is not None}
    state_places, state_pages = _place_cells(cells, slice_bytes // STATE_ITEM_BYTES)
    places |= state_places
    groups = CacheGroups(tuple(described), state_pages)
    return CacheLayout(slices, slice_bytes, groups, tuple(map(places.get, range(spec.layers))))


def page_slices(spec: DecoderSpec, ranks: int) -> int:
    """Workers can exchange pages only if this is equal.

    With more ranks than KV heads, ranks hold copies of a head. If they still hold different parts
    of another layer, each rank is a slice of its own.
    """
    counts = {spec.kv_shape(layer).heads for layer in range(spec.layers)} - {0}
    counts |= {part.number for shape in spec.state_shapes.values() for part in shape.channels}
    common = math.gcd(*counts)
    return common if len(counts) == 1 or common % ranks == 0 else ranks


def _group_layers(
    spec: DecoderSpec, shapes: dict[int, KvShape]
) -> tuple[list[int], list[list[int]]]:
    """The layers of the full group, and those of each window."""
    if not shapes:
        raise SetupError("The model has no attention layer, which the prefix cache needs.")
    if spec.transformers_class or spec.cross_layers:
        return list(shapes), []
    full = [at for at, shape in shapes.items() if not shape.window]
    heads = shapes[full[0] if full else min(shapes)].heads
    if any(shapes[at].heads != heads for at in full):
        raise SetupError("Layers without a window must all have the same number of KV heads.")
    alike = [at for at, shape in shapes.items() if shape.heads == heads]
    full = [at for at in alike if not 0 < shapes[at].window < _LONGEST_WINDOW]
    full = full or alike[: math.ceil(len(shapes) * _KEPT_SHARE)]
    windows = defaultdict(list)
    for layer, shape in shapes.items():
        if layer not in full:
            windows[shape.window, shape.is_chunked, shape.heads].append(layer)
    return full, list(windows.values())


def _cell_sizes(shape: StateShape, slices: int) -> list[tuple[int, int]]:
    """For the convolution, and then any matrices: the items of a cell, and the cells in a slice."""
    widths = [max(1, part.number // slices) * part.dim for part in shape.channels]
    channels = math.gcd(_MAX_CELL_CHANNELS, *widths)
    sizes = [((shape.taps - 1) * channels, sum(widths) // channels)]
    if shape.matrices:
        cells = shape.matrices // slices * -(-shape.value_dim // CELL_COLUMNS)
        sizes.append((shape.key_dim * CELL_COLUMNS, cells))
    return sizes


def _place_cells(
    sizes: dict[int, list[tuple[int, int]]], slice_items: int
) -> tuple[dict[int, StatePlace], int]:
    """Cells of one size share pages. Also returns how many pages a state takes."""
    runs: defaultdict[int, list[Cells]] = defaultdict(list)
    page = 0
    for kind in range(2):
        of_kind = {layer: each[kind] for layer, each in sizes.items() if kind < len(each)}
        for items in dict.fromkeys(items for items, _ in of_kind.values()):
            first = 0
            for layer, (own, count) in of_kind.items():
                if own == items:
                    runs[layer].append(Cells(items, page, first, count))
                    first += count
            page += -(-first // (slice_items // items))
    places = {at: StatePlace(each[0], each[1] if each[1:] else None) for at, each in runs.items()}
    return places, page
