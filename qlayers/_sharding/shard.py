"""Which rows and columns of a layer a rank holds, and how its scales then lie."""

from collections.abc import Sequence
from math import gcd
from numbers import Integral
from typing import NamedTuple

from qlayers._config.config import QuantConfig, activation_format, weight_format
from qlayers._packing.columns import FINEST_GROUP
from qlayers._weight.spec import ScaleLayout
from shared_kernels.formats import WHOLE, Format, round_up

ShardId = int | str | None
_WHOLE_WORDS = 32  # columns that fill whole 32-bit words, at any width of code


class Part(NamedTuple):
    """One of the matrices that a layer fuses, or its only one."""

    id: ShardId
    size: int  # rows in all
    rows: range  # this rank's


class Window(NamedTuple):
    """The rows and columns of a matrix that some tensor stands for."""

    rows: range
    columns: range


class Shard(NamedTuple):
    """A rank's matrix: its rows of each part, one part under another, in its columns."""

    parts: tuple[Part, ...]
    k: int  # columns in all
    columns: range  # this rank's

    @property
    def n(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def local(self, index: int) -> slice:
        """Where a part lies in the rank's matrix."""
        top = sum(len(part.rows) for part in self.parts[:index])
        return slice(top, top + len(self.parts[index].rows))

    def locate(self, shard_id: ShardId, owner: str = "this layer") -> tuple[int, dict[int, range]]:
        """The height of the matrix that `shard_id` names, and by each part's index, the rank's rows of it.

        None names all parts, fused.
        """
        if shard_id is None:
            top, found = 0, {}
            for index, (_, size, rows) in enumerate(self.parts):
                found[index] = range(top + rows.start, top + rows.stop)
                top += size
            return top, found
        if isinstance(shard_id, str | Integral) and not isinstance(shard_id, bool):
            for index, part in enumerate(self.parts):
                if shard_id in (part.id, index):
                    return part.size, {index: part.rows}
        known = "".join(f"{part.id!r}, " for part in self.parts if part.id is not None)
        raise ValueError(f"unknown shard id {shard_id!r}; {owner} takes {known}{'or ' * bool(known)}None")

    def window(self, index: int, format: Format | None, act_order: bool = False) -> Window:
        """The least of a part that holds the rank's piece in whole blocks. None is the format of floats."""
        part = self.parts[index]
        if format is None:
            return Window(part.rows, self.columns)
        height, width = window_steps(format)
        columns = range(self.k) if act_order else _widened(self.columns, width, self.k)
        return Window(_widened(part.rows, height, part.size), columns)

    def float_window(self, index: int, format: Format | None, act_order: bool = False) -> Window:
        """The least of a float part that quantizes to the codes and scales that all of it would."""
        rows, columns = self.window(index, format, act_order)
        if format and (format.outer_scale or format.block[0] == WHOLE):
            return Window(range(self.parts[index].size), range(self.k))
        return Window(rows, range(self.k) if format and format.block[1] == WHOLE else columns)

    def scale_layout(self, config: QuantConfig | None, act_order: bool = False) -> ScaleLayout | None:
        """The largest blocks in which the rank's scales keep their values, whatever is loaded."""
        if config is None:
            return None
        format = weight_format(config, "float32")
        (height, width), (start, k) = format.block, (self.columns.start, len(self.columns))
        offset = 0
        if not act_order and width != WHOLE and start % width and start % width + k > width:
            finer, activations = gcd(start, width), activation_format(config)
            # Blocks of activations must stay in step with the weight's, as the 8-bit tensor cores need too.
            in_step = activations and (activations.block[1] != WHOLE or activations.element == format.element)
            width, offset = (width, start % width) if in_step or finer < FINEST_GROUP else (finer, 0)
        block = self._block_rows(height), width
        by_row = format.outer_scale and len(self.parts) > 1
        return ScaleLayout(block, by_row, offset, self.k if act_order else offset + k)

    def _block_rows(self, height: int) -> int:
        if height in (1, WHOLE):
            return height if len(self.parts) == 1 else 1
        # A part may come alone or fused with the others, and its blocks begin elsewhere in each case.
        edges, fused = [], self.locate(None)[1]
        for index, part in enumerate(self.parts):
            top = self.local(index).start
            firsts = (-rows.start % height for rows in (part.rows, fused[index]))
            edges += [top, *(top + first for first in firsts if first < len(part.rows))]
        finer = gcd(height, *edges)
        return 1 if finer % 2 else finer


def window_steps(format: Format) -> tuple[int, int]:
    """A window of codes begins at a multiple of these."""
    height, width = format.block
    return max(height, 1), _WHOLE_WORDS if width == WHOLE else width


def by_rows(k: int, sizes: Sequence[int], rank: int, ranks: int, fused: bool = False) -> Shard:
    """Column parallel: each rank has some outputs of every part."""
    names = [f"output_sizes[{index}]" for index in range(len(sizes))] if fused else ["output_size"]
    parts = (
        Part(index if fused else None, size, _share(name, size, rank, ranks))
        for index, (name, size) in enumerate(zip(names, sizes, strict=True))
    )
    return Shard(tuple(parts), k, _share("input_size", k, 0, 1))


def by_columns(k: int, n: int, rank: int, ranks: int) -> Shard:
    """Row parallel: each rank has some inputs."""
    return Shard((Part(None, n, _share("output_size", n, 0, 1)),), k, _share("input_size", k, rank, ranks))


def by_heads(
    k: int, head_size: int, v_head_size: int, heads: int, kv_heads: int, rank: int, ranks: int
) -> Shard:
    """With fewer KV heads than ranks, a rank has the one that its queries use."""
    check_size("head_size", head_size)
    check_size("v_head_size", v_head_size)
    check_size("total_num_kv_heads", kv_heads)
    queries = _share("total_num_heads", heads, rank, ranks)
    if heads % kv_heads:
        raise ValueError(f"total_num_heads={heads} is not a multiple of total_num_kv_heads={kv_heads}")
    if kv_heads % ranks and ranks % kv_heads:
        raise ValueError(f"one of total_num_kv_heads={kv_heads} and tp_size={ranks} must divide the other")
    first = rank * kv_heads // ranks
    keys = range(first, first + max(kv_heads // ranks, 1))
    kinds = (
        ("q", heads, queries, head_size),
        ("k", kv_heads, keys, head_size),
        ("v", kv_heads, keys, v_head_size),
    )
    parts = (Part(id, all * size, range(own.start * size, own.stop * size)) for id, all, own, size in kinds)
    return Shard(tuple(parts), k, _share("hidden_size", k, 0, 1))


def check_size(name: str, size: object) -> None:
    if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")


def _share(name: str, size: int, rank: int, ranks: int) -> range:
    check_size(name, size)
    if size % ranks:
        raise ValueError(f"{name}={size} is not divisible by tp_size={ranks}")
    return range(rank * size // ranks, (rank + 1) * size // ranks)


def _widened(span: range, step: int, limit: int) -> range:
    return range(span.start // step * step, min(round_up(span.stop, step), limit))
