"""Column maps, which let the kernels serve groups that are not runs of equal length.

That is so with GPTQ's act-order, and where a shard begins inside a group. The columns are stored
sorted by group, and padded so that each stored group lies within one of the original ones. x is
gathered to match. A padding column repeats a real one of its group, which keeps the ranges of
activations as they were, under codes that decode to exactly 0.
"""

from typing import NamedTuple

import numpy as np

from qlayers._packing.fields import pack_fields, unpack_fields
from shared_kernels.formats import Element, QuantTensors, ceil_div

FINEST_GROUP = 16  # that the kernels take


def stored_shape(k: int, group: int, offset: int, span: int) -> tuple[int, int]:
    """The size of a stored group, and the stored columns. They hold for any order of the columns."""
    groups = ceil_div(span, group)
    if offset:
        return group, span
    # A shard of an act-order weight has any number of each group's columns, and pads each group.
    fine = FINEST_GROUP * (k // FINEST_GROUP + groups)
    return (FINEST_GROUP, fine) if k < span and fine < groups * group else (group, groups * group)


def check_groups(g_idx: np.ndarray, name: str, group: int, groups: int) -> None:
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise ValueError(f"{name} must name groups 0 to {groups - 1}, got {g_idx.min()} to {g_idx.max()}")
    if (counts := np.bincount(g_idx)).max() > group:
        raise ValueError(
            f"{name} puts {counts.max()} columns in group {counts.argmax()}, which holds {group}"
        )


class ColumnMap(NamedTuple):
    sources: np.ndarray  # for each stored column, the original one
    places: np.ndarray  # for each original column, the stored one
    owners: np.ndarray  # for each stored group, the original one
    size: int  # of a stored group

    @classmethod
    def of(cls, g_idx: np.ndarray, groups: int, size: int, width: int) -> "ColumnMap":
        counts, order = np.bincount(g_idx, minlength=groups), np.argsort(g_idx, kind="stable")
        # A group with no column here is stored too, or its scales would be lost.
        shares = np.maximum(-(-counts // size), 1)
        starts, ends = (shares.cumsum() - shares) * size, counts.cumsum()
        shares[-1] += ceil_div(width, size) - shares.sum()
        owners, places = np.arange(groups).repeat(shares), np.empty(len(g_idx), np.int32)
        places[order] = np.arange(len(g_idx)) + (starts - ends + counts).repeat(counts)
        sources = order[ends - 1][owners].repeat(size)[:width].astype(np.int32)
        sources[places] = np.arange(len(g_idx))
        return cls(sources, places, owners, size)

    def stored(self, element: Element, plain: QuantTensors[np.ndarray]) -> QuantTensors[np.ndarray]:
        fields = unpack_fields(plain.codes, element.bits, len(self.places)).take(self.sources, 1)
        padding = np.flatnonzero(self.places[self.sources] != np.arange(len(self.sources)))
        fields[:, padding] = element.offset
        if plain.zeros is not None:
            zeros = plain.zeros.take(self.owners[padding // self.size], 1)
            if element.offset and ((zeros < element.low) | (zeros > element.high)).any():
                raise ValueError(
                    f"weight_zero_point must lie within the codes, {element.low} to {element.high}"
                )
            fields[:, padding] += zeros.view(np.uint8)
        return _with(element, plain, fields, self.owners)

    def plain(self, element: Element, stored: QuantTensors[np.ndarray]) -> QuantTensors[np.ndarray]:
        fields = unpack_fields(stored.codes, element.bits, len(self.sources)).take(self.places, 1)
        return _with(element, stored, fields, np.unique(self.owners, return_index=True)[1])


def _with(
    element: Element, tensors: QuantTensors[np.ndarray], fields: np.ndarray, groups: np.ndarray
) -> QuantTensors[np.ndarray]:
    scales, zeros = (None if tensor is None else tensor.take(groups, 1) for tensor in tensors[1:3])
    return QuantTensors(pack_fields(fields, element.bits).view(element.storage), scales, zeros, tensors.outer)
