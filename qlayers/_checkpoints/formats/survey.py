"""Finds and reads a checkpoint's quantized layers with no model to say what they are."""

from collections.abc import Iterator
from typing import NamedTuple

from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.formats.checkpoint import Checkpoint
from qlayers._checkpoints.formats.expert_origins import Stacked
from qlayers._checkpoints.formats.plain import Plain
from qlayers._checkpoints.formats.stored import StoredLinear
from qlayers._models.experts import WEIGHTS
from qlayers._sharding.shard import Shard, by_columns, by_rows
from shared_kernels.formats import ceil_div

_CODES = "qweight", "weight_packed", "quant_weight", "weight"


def quantized_paths(tensors: Tensors) -> list[str]:
    owners = dict.fromkeys(name.rpartition(".")[0] for name in tensors.entries)
    return [path for path in owners if StoredLinear(tensors, path, 0, 0).mark()]


class ExpertStack(NamedTuple):
    """One matrix of every expert, in gpt-oss's MXFP4."""

    owner: str
    shard: Shard
    experts: int

    def origins(self, tensors: Tensors) -> Stacked:
        return Stacked(tensors, self.owner, self.shard, self.experts, like_gpt_oss=True)


def expert_stacks(tensors: Tensors) -> dict[str, ExpertStack]:
    """By the name that their floats would have."""
    ends, stacks = [f"{name}_blocks" for name in WEIGHTS], {}
    for owner in dict.fromkeys(
        o for o, _, end in (n.rpartition(".") for n in tensors.entries) if end in ends
    ):
        (experts, gate_up), (_, hidden) = (_experts_and_rows(tensors, f"{owner}.{end}") for end in ends)
        inner = ceil_div(gate_up, 2)
        shards = by_rows(hidden, [inner] * 2, 0, 1, fused=True), by_columns(inner, hidden, 0, 1)
        for name, shard in zip(WEIGHTS, shards, strict=True):
            stacks[f"{owner}.{name}"] = ExpertStack(owner, shard, experts)
    return stacks


def _experts_and_rows(tensors: Tensors, name: str) -> tuple[int, int]:
    if name not in tensors:
        raise tensors.error(name, "is missing")
    if len(shape := tensors.entries[name].shape) != 4 or 0 in shape:
        raise tensors.error(name, f"must have shape [experts, N, K / 32, 16], got {list(shape)}")
    return shape[0], shape[1]


def read_layer(checkpoint: Checkpoint, path: str) -> tuple[StoredLinear, Plain]:
    """Most formats do not store N and K. Readers check every shape, so they accept only the right ones."""
    failures = []
    for n, k in dict.fromkeys(_possible_sides(checkpoint.tensors, path)):
        layer = StoredLinear(checkpoint.tensors, path, n, k)
        try:
            return layer, checkpoint.read(layer)
        except ValueError as error:
            failures.append((len(layer.taken), str(error)))
    # The attempt that got furthest met the real fault.
    raise ValueError(max(failures, key=lambda failure: failure[0])[1])


def _possible_sides(tensors: Tensors, path: str) -> Iterator[tuple[int, int]]:
    layer = StoredLinear(tensors, path, 0, 0)
    if "weight_shape" in layer:
        n, k = layer.take("weight_shape", (2,), "int64", "int32").tolist()
        if min(n, k) < 1:
            raise layer.error("weight_shape", f"must hold two positive sizes, got {[n, k]}")
        yield n, k
        return
    if (name := next((name for name in _CODES if name in layer), None)) is None:
        raise layer.error(str(layer.mark()), "has no codes beside it")
    if len(shape := tensors.entries[f"{path}.{name}"].shape) != 2 or 0 in shape:
        raise layer.error(name, f"must be a matrix, got shape {list(shape)}")
    rows, columns = shape
    if name == "qweight":  # [K, N], packed along either side
        yield from ((columns, rows * 8), (columns, rows * 4), (columns * 8, rows))
        if (order := tensors.entries.get(f"{path}.g_idx")) and len(order.shape) == 1:
            yield columns, order.shape[0]  # the last word is not full
    else:  # [N, K] in bytes or words, with fields of 8, 4 or 6 bits
        yield from ((rows, k) for k in (columns, columns * 2, columns * 4 // 3, columns * 4, columns * 8))
        yield rows * 2, columns
