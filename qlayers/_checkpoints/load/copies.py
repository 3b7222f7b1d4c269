"""Loads the tensors that stay as they are, a band of rows at a time: an embedding can dwarf any linear."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from qlayers._checkpoints.files.tensors import Axis, Tensors
from qlayers._checkpoints.formats.stored import FLOATS
from qlayers._checkpoints.load.context import LoadContext
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Framework, Tensor

_BAND = 1 << 18  # elements


class Copy(NamedTuple):
    name: str
    target: Tensor
    transposed: bool


class Excerpt(NamedTuple):
    """A window of a stored tensor."""

    tensors: Tensors
    name: str
    rows: Axis
    columns: Axis


def choose_copies(job: LoadContext, copies: list[Copy]) -> list[Copy]:
    """One for each tensor. Writers keep one name of a tied tensor, or all of them."""
    groups = defaultdict(list)
    for copy in copies:
        groups[job.identity(copy.target), prod(copy.target.shape)].append(copy)
    return [_choose(job, tied) for tied in groups.values()]


def apply_copy(job: LoadContext, copy: Copy) -> None:
    target = copy.target.detach()
    excerpt = _whole(job.checkpoint.tensors, copy.name)
    write_bands(job.framework, excerpt, target if target.ndim else target[None], copy.transposed)


def bands(excerpt: Excerpt) -> Iterator[tuple[slice, np.ndarray]]:
    """Each with its place among the window's rows."""
    tensors, name, rows, columns = excerpt
    if columns.length:
        for top in range(0, rows.length, step := max(_BAND // columns.length, 1)):
            band = Axis(rows.size, rows.start + top, min(rows.start + top + step, rows.stop))
            yield slice(top, top + band.length), tensors.read_part(name, band, columns)


def write_bands(framework: Framework, excerpt: Excerpt, target: Tensor, transposed: bool) -> None:
    dtype, device = framework.dtype(target), framework.device(target)
    for rows, band in bands(excerpt):
        band = band.T if transposed else band.reshape(-1, *target.shape[1:])
        source = to_tensor(framework, band.astype(dtype, copy=False), device)
        with framework.ops.scope(target):
            framework.ops.write(target[:, rows] if transposed else target[rows], source)


def _choose(job: LoadContext, tied: list[Copy]) -> Copy:
    tensors = job.checkpoint.tensors
    first, *others = stored = [copy for copy in tied if copy.name in tensors] or tied[:1]
    for name, target, transposed in stored:
        dtype, shape = job.framework.dtype(target), tuple(target.shape)
        tensors.check(name, FLOATS if dtype in FLOATS else (dtype,), shape[::-1] if transposed else shape)
        job.used.add(name)
    for other in others:
        pairs = zip(bands(_whole(tensors, first.name)), bands(_whole(tensors, other.name)), strict=True)
        if not all(np.array_equal(one, another) for (_, one), (_, another) in pairs):
            raise tensors.error(other.name, f"differs from {first.name}, to which it is tied")
    return first


def _whole(tensors: Tensors, name: str) -> Excerpt:
    count, *rest = tensors.entries[name].shape or (1,)
    return Excerpt(tensors, name, Axis.whole(count), Axis.whole(prod(rest)))
