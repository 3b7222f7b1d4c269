"""Row mappings: which expert multiplies which row, for MoT and MoE.

A slot is one row of a mapped product: a token in MoT, and one of a token's choices in MoE, where
slot `token * top_k + choice` belongs to `token`. Plain integers here are addresses, and 0 is none.
"""

from typing import Literal, NamedTuple, Protocol

from shared_kernels.dlpack import View
from shared_kernels.formats import Format, QuantTensors, ceil_div


class Routing(NamedTuple):
    """How logits become experts and weights, in float32.

    Experts are chosen by score plus correction bias, best first, and the lower index wins a tie.
    With several groups, only the `top_groups` best may be chosen from; a group is worth the sum
    of its best two if there is a bias, else its best. Weights are the scores without the bias,
    divided by their sum + 1e-20 if `renormalize`, times `scale`.
    """

    top_k: int
    renormalize: bool = False
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class ExpertLoad(NamedTuple):
    """What the host knows of how slots fall on experts."""

    slots: int  # expected on these experts
    experts: int
    counts: tuple[int, ...] = ()  # of each expert, where known


class Tiles(NamedTuple):
    """Slots sorted by expert, each expert's padded to whole tiles. Those in use come first."""

    slots: int  # int32 [capacity, width]; -1 is padding, and may be anywhere
    experts: int  # int32 [1 + capacity]: how many tiles are in use, then the expert of each
    capacity: int
    width: int


def most_tiles(slots: int, experts: int, width: int) -> int:
    """The capacity that any routing fits in."""
    return min(slots, ceil_div(slots, width) + experts - 1)


class MappedGemm(Protocol):
    def __call__(
        self,
        x: QuantTensors[View],
        tiles: Tiles,
        fanout: int,
        factors: int,
        biases: tuple[int, int],
        y: int,
        stream: int,
        reused: bool = False,
    ) -> None:
        """`y[slot] = gate(factors[slot] * x[slot // fanout] @ W^T + bias)`, by the slot's expert.

        Float x is all in `codes`; its rows and scales lie as a Gemm or a QuantizedGemm wants them.
        `factors` is float32. `biases` are those of the first two experts, and the others' follow
        at the same distance. y is dense, and rows that no tile names are left alone.
        The tiles are `reused` if another mapped product has been launched on them.
        """


class Choosing(NamedTuple):
    """What routing reads, and where it writes."""

    routing: Routing
    logits: View  # [tokens, experts]
    bias: int  # float32
    ids: View  # int32 [slots]
    weights: int  # float32 [slots]


class Quantizing(NamedTuple):
    """Activations to quantize, as `Backend.quantizer` takes them when no scale is given."""

    format: Format
    x: View
    out: QuantTensors[View]
    values: tuple[View, bool] | None


class Dispatch(Protocol):
    """The kernels around a mapped product. No size is 0, but for one of `assign`'s lists."""

    def route(self, choosing: Choosing, stream: int) -> None:
        """Ids are distinct and in range whatever the logits hold. A NaN makes its token's weights NaN."""

    def group(
        self,
        ids: View | Choosing,
        expert_map: View | None,
        experts: int,
        local_ids: int,
        tiles: Tiles,
        stream: int,
        beside: Quantizing | None,
    ) -> bool:
        """Fills `tiles` from a dense int32 or int64 vector that names each slot's expert.

        int32 `local_ids` receives them after the dense int32 `expert_map`, with -1 for any that is
        out of range before or after it. To spare launches it can route first, and then need not write
        the `Choosing`'s ids. It may also do the work `beside`, and says whether it did.
        """

    def assign(self, lists: tuple[View, View], ids: int, tiles: Tiles, y: View, stream: int) -> None:
        """Fills `tiles` and int32 `ids` from two experts' lists of tokens, int32 or int64 of any stride.

        The capacity is the sum of the lists' lengths in whole tiles. Indices out of range are passed
        over, and a token in both lists is the second's. One in neither gets id -1 and a zero row of y.
        """

    def combine(self, y: View, ids: int, weights: int, addend: int, out: int, stream: int) -> None:
        """Sums a dense `[tokens, top_k, n]` over its choices, in order and in float32, then adds `addend`.

        Slots with a negative id count for nothing, whatever they hold. With no `weights`, each is 1.
        """
