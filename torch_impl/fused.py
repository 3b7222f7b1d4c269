"""PyTorch's packed INT4 and INT8 products."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qlayers._framework.fused import BAND, FusedKernel
from shared_kernels.backend import Matrix

_GROUP = 32  # the smallest that the ops take


def fused_kernel(matrix: Matrix, device: torch.device) -> FusedKernel:
    return _Int4Kernel(matrix, device) if matrix.format.element.bits == 4 else _Int8Kernel(matrix)


class _Int8Kernel:
    """It takes the plain layout."""

    columns = None

    def __init__(self, matrix: Matrix) -> None:
        self.scale_spec = ((matrix.n,), matrix.format.scale_dtype)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return codes

    unpack_codes = unpack_rows = pack_codes

    def pack_scales(self, scales: Tensor) -> Tensor:
        return scales[:, 0]

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return scales[:, None]

    def __call__(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(_aligned(x), codes, scales)


class _Int4Kernel:
    """It computes `(field - 8) * scale + offset`. An offset would round a zero point, so it is always 0."""

    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        format, n, k = matrix[:3]
        self._group = format.block[1]
        self._places, self._words, self.columns = _layout(device, k)
        self.scale_spec = ((k // self._group, n, 2), format.scale_dtype)
        tiles = _inner_tiles(k)
        self._tiled_shape = n // 8, k // (16 * tiles), 32, tiles // 2

    def pack_codes(self, codes: Tensor) -> Tensor:
        return _convert(_fields(codes))

    def unpack_codes(self, codes: Tensor) -> Tensor:
        bands = _fields(codes).view(-1, len(self._places))
        fields = bands.index_select(1, self._places).view(*codes.shape, 2)
        return torch.add(fields[..., 0], fields[..., 1], alpha=16)

    def unpack_rows(self, codes: Tensor) -> Tensor:
        if self._words is None:
            return self.unpack_codes(codes)
        bands = codes.view(torch.int32).view(-1, len(self._words))
        return bands.index_select(1, self._words).view(torch.uint8).view(codes.shape)

    def pack_scales(self, scales: Tensor) -> Tensor:
        return torch.stack([scales.T, torch.zeros_like(scales.T)], -1)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return scales[..., 0].T.contiguous()

    def __call__(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        if x.is_cpu:
            return torch._weight_int4pack_mm_for_cpu(_aligned(x), codes, self._group, scales)
        tiled = codes.view(torch.int32).view(self._tiled_shape)
        return torch._weight_int4pack_mm(_aligned(x), tiled, self._group, scales)


def _aligned(x: Tensor) -> Tensor:
    """The ops load whole vectors, and do not check their addresses."""
    return x.clone() if x.data_ptr() % 64 else x


def _inner_tiles(k: int) -> int:
    return next(tiles for tiles in (8, 4, 2) if k % (16 * tiles) == 0)


def _fields(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)


def _convert(fields: Tensor) -> Tensor:
    """torch's own prepack of `[n, k]` fields, as `[n, k / 2]` bytes."""
    n, k = fields.shape
    if fields.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(fields.int(), _inner_tiles(k))
    packed = torch._convert_weight_to_int4pack(fields[:, ::2] * 16 + fields[:, 1::2], _inner_tiles(k))
    return packed.view(torch.uint8).view(n, k // 2)


class _Layout(NamedTuple):
    """Of one band. On GPUs a word of eight fields stays within a row and a group, so it can move whole."""

    places: Tensor  # where each field is stored
    words: Tensor | None = None  # the order of the words that gives rows
    columns: Tensor | None = None  # and the order of the columns in those rows


@cache
def _layout(device: torch.device, k: int) -> _Layout:
    """It differs between vendors and even between CPUs, and torch has no inverse of its prepack.

    So each field's own index goes through the prepack, one hexadecimal digit at a time.
    """
    indices = torch.arange(BAND * k, dtype=torch.int32, device=device).view(BAND, k)
    sources = torch.zeros_like(indices)
    for shift in range(0, (BAND * k - 1).bit_length(), 4):
        sources += _fields(_convert((indices >> shift & 15).to(torch.uint8))).int() << shift
    # Passing through the host makes the tables ready for any stream.
    by_word, indices = sources.cpu().view(-1, 8), indices.cpu()
    words = by_word.amin(1).argsort()
    rows = by_word[words].view(BAND, k)
    keeps_groups = rows.equal(rows[0] + indices[:, :1]) and (rows // _GROUP).equal(indices // _GROUP)
    tables = [by_word.flatten().argsort(), *([words, rows[0]] if keeps_groups else [])]
    return _Layout(*(table.int().to(device) for table in tables))
