"""The rarer ways to choose experts, in the framework's own ops. None waits for the device."""

from math import prod

from qlayers._engines.fallback.dispatcher import chosen_weights, scores_of, within
from qlayers._framework.arrays import Array, concat, workspace
from qlayers._framework.protocol import Framework, Tensor
from shared_kernels.mapping import Routing


def by_token(
    framework: Framework, table: Tensor, input_ids: Tensor, logits: Tensor, routing: Routing
) -> tuple[Tensor, Tensor]:
    """The ids that the table has for each token, and the weights that the logits give them."""
    *leading, experts = logits.shape
    tokens, shape = prod(leading), (*leading, routing.top_k)
    with workspace(framework, logits) as space:
        ids = _look_up(space.array(table), space.array(input_ids).reshape(tokens))
        scores = scores_of(routing, space.array(logits).to("float32").reshape(tokens, experts))
        # An id that is out of range scores 0, so that it takes no share of the others' weight.
        scores = concat([scores, space.zeros((tokens, 1), "float32")], 1)
        weights = chosen_weights(routing, scores, within(ids, experts))
        return ids.reshape(*shape).tensor, weights.reshape(*shape).tensor


def balanced(framework: Framework, ids: Tensor, experts: int) -> Tensor:
    """Ids of this shape that take all experts in turn."""
    with workspace(framework, ids) as space:
        return _modulo(space.arange(prod(ids.shape)), experts).reshape(*ids.shape).tensor


def physical(framework: Framework, ids: Tensor, log2phy: Tensor) -> Tensor:
    """Where an expert has several copies, tokens take them in turn."""
    slots, top_k = prod(ids.shape), ids.shape[-1]
    with workspace(framework, ids) as space:
        table = space.array(log2phy).reshape(len(log2phy), prod(log2phy.shape[1:]))
        copies = _look_up(table, space.array(ids).reshape(slots))
        if table.shape[1] > 1:
            copies = copies.pick_in_rows(_modulo(space.arange(slots) // top_k, table.shape[1]).column())
        return copies.reshape(*ids.shape).tensor


def _look_up(table: Array, keys: Array) -> Array:
    """The table's rows in int32, with -1 for a key that is out of range."""
    count = table.shape[0]
    keys = within(keys, count)
    return table.pick(keys.at_most(count - 1)).to("int32").replaced(keys.equals(count).column(), -1)


def _modulo(values: Array, count: int) -> Array:
    return values - values // count * count
