"""The Dispatcher in a framework's own ops. No shape depends on a value, so nothing waits for the device."""

from functools import reduce
from math import inf, nan, prod
from operator import add

import numpy as np

from qlayers._engines.engine import Logits, RowMap, dense
from qlayers._engines.fallback.codecs import is_nan
from qlayers._framework.arrays import Array, concat, workspace
from qlayers._framework.protocol import Framework, Tensor
from shared_kernels.formats import ceil_div
from shared_kernels.mapping import ExpertLoad, Routing, most_tiles

_LARGEST = float(np.finfo(np.float32).max)


class FrameworkDispatcher:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def route(self, routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        with workspace(self._framework, logits) as space:
            scores = scores_of(routing, space.array(logits).to("float32"))
            # The lowest cost wins. Those that may be chosen are finite.
            costs = scores.like(0) - (scores if bias is None else scores + space.array(bias))
            costs = costs.at_most(_LARGEST).replaced(is_nan(costs), _LARGEST)
            if routing.top_groups < routing.groups:
                costs = _within_best_groups(routing, costs, 1 if bias is None else 2)
            ids = costs.order()[:, : routing.top_k].to("int32")
            return ids.tensor, chosen_weights(routing, scores, ids).tensor

    def group(self, ids: Tensor | Logits, expert_map: Tensor | None, load: ExpertLoad, width: int) -> RowMap:
        weights = None
        if isinstance(ids, Logits):
            ids, weights = (dense(self._framework, tensor) for tensor in self.route(*ids))
            ids = self._framework.reshape(ids, (prod(ids.shape),))
        slots, experts = ids.shape[0], load.experts
        capacity = most_tiles(slots, experts, width)
        with workspace(self._framework, ids) as space:
            keys = space.array(ids)
            if expert_map is not None:
                table = concat([space.array(expert_map), space.full((1,), -1, "int32")], 0)
                keys = table.pick(within(keys, expert_map.shape[0]))
            keys = within(keys, experts)
            order = keys.order()
            edges = keys.pick(order).count_below(space.arange(experts + 1))
            starts, stops = edges[:-1], edges[1:]
            tile_counts = (stops - starts + (width - 1)) // width
            tile_stops, tiles = tile_counts.cumsum(), space.arange(capacity)
            # Spare tiles go to the last expert, past whose slots they lie.
            owners = tile_stops.count_below(tiles + 1).at_most(experts - 1)
            firsts = (starts - (tile_stops - tile_counts) * width).pick(owners) + tiles * width
            places = firsts.column() + space.arange(width)
            table = order.column().take(places.at_most(slots - 1))
            table = table.replaced(places + 1 > stops.pick(owners).column(), -1)
            header = concat([tile_stops[-1:], owners], 0)
            local = keys.replaced(keys.equals(experts), -1)
            return RowMap(local.tensor, load, table.tensor, header.tensor, capacity, width, weights)

    def assign(self, lists: tuple[Tensor, Tensor], y: Tensor, load: ExpertLoad, width: int) -> RowMap:
        """Each list fills its own tiles, the first's first."""
        tokens = y.shape[0]
        with workspace(self._framework, y) as space:
            self._framework.clear(y)
            named = {e: within(space.array(lists[e]), tokens) for e in (0, 1) if load.counts[e]}
            ids = space.full((tokens + 1,), -1, "int32")  # The last takes what is out of range.
            for expert, indices in named.items():
                ids = ids.put(indices, space.full(indices.shape, expert, "int32"))
            tables, owners = [], []
            for expert, indices in named.items():
                count = ceil_div(load.counts[expert], width)
                kept = indices.replaced((ids.pick(indices) > expert) | indices.equals(tokens), -1)
                tables.append((kept + 1).column().resized(count * width, 1).reshape(count, width) - 1)
                owners.append(space.full((count,), expert, "int32"))
            table = concat(tables, 0)
            header = concat([space.full((1,), table.shape[0], "int32"), *owners], 0)
            return RowMap(ids[:tokens].tensor, load, table.tensor, header.tensor, table.shape[0], width)

    def combine(self, y: Tensor, ids: Tensor, weights: Tensor | None, addend: Tensor | None) -> Tensor:
        tokens, top_k, n = y.shape
        with workspace(self._framework, y) as space:
            terms = space.array(y).to("float32")
            if weights is not None:
                terms *= space.array(weights).reshape(tokens, top_k, 1)
            terms = terms.replaced(space.array(ids).reshape(tokens, top_k, 1) < 0, 0)
            total = reduce(add, (terms[:, choice] for choice in range(top_k)))
            if addend is not None:
                total += space.array(addend).to("float32").reshape(tokens, n)
            return total.to(self._framework.dtype(y)).tensor


def sigmoid(values: Array) -> Array:
    return values.like(1) / ((values.like(0) - values).exp() + 1)


def scores_of(routing: Routing, logits: Array) -> Array:
    if routing.scoring == "sigmoid":
        return sigmoid(logits)
    powers = (logits - logits.max(1)).exp()
    return powers / powers.sum(1)


def chosen_weights(routing: Routing, scores: Array, ids: Array) -> Array:
    weights = scores.pick_in_rows(ids)
    if routing.renormalize:
        weights /= weights.sum(1) + 1e-20
    spoiled = is_nan(scores).to("int32").max(1) > 0
    return (weights * routing.scale).replaced(spoiled, nan)


def _within_best_groups(routing: Routing, costs: Array, counted: int) -> Array:
    """A group costs the sum of its `counted` cheapest. Those left out become infinite."""
    (tokens, experts), groups = costs.shape, routing.groups
    members = costs.reshape(tokens * groups, experts // groups)
    totals = members.pick_in_rows(members.order()[:, :counted]).sum(1).reshape(tokens, groups)
    ranks = totals.order().order()
    return members.replaced(ranks.column() > routing.top_groups - 1, inf).reshape(tokens, experts)


def within(indices: Array, count: int) -> Array:
    """In int32, with `count` for any that is out of range."""
    indices = indices.to(indices.dtype)  # Paddle's operators would make the caller's tensor contiguous.
    return indices.replaced((indices < 0) | (indices > count - 1), count).to("int32")
