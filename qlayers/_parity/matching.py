"""Finds, for each call in one record, the same call in another."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import gcd
from typing import NamedTuple

import numpy as np

from qlayers._parity.records import ROOT, Call, Layer, Record

_MOST_WRAPPERS = 3  # names that one model may have before all its paths, as in "base_model.model.model."


class Side(NamedTuple):
    """A call of a layer, or of one part of a fused layer."""

    layer: Layer
    call: Call


class Match(NamedTuple):
    path: str  # as the first record has it, or would if that layer were not fused
    a: Side
    b: Side


Layers = dict[str, list[Side]]  # each layer's calls, by the name under which it is matched


def match(a: Record, b: Record, renames: Mapping[str, str]) -> list[Match]:
    """In the order in which the first record's calls returned."""
    renamed = {path: _renamed(path, renames) for path in b.layers}
    prefix_a, prefix_b = _wrappers(list(a.layers), list(renamed.values()))

    def name_in_a(path: str) -> str:
        """Paths are matched in the first record's terms. One outside the wrapper, as a head is, stays."""
        name = renamed[path]
        if name == ROOT or not name.startswith(prefix_b):
            return name
        moved = prefix_a + name.removeprefix(prefix_b)
        return name if name in a.layers and moved not in a.layers else moved

    first, second = _grouped(a, str), _grouped(b, name_in_a)
    fused = a.fused | b.fused
    _unfuse(first, second, fused)
    _unfuse(second, first, fused)
    _match_fused_names(first, second, fused)
    order = {(call.path, call.number): place for place, call in enumerate(a.calls)}
    matches = [
        Match(name, *sides)
        for name in first
        for sides in zip(first[name], second.get(name, ()), strict=False)
    ]
    return sorted(matches, key=lambda found: order[found.a.call.path, found.a.call.number])


def _grouped(record: Record, name_of: Callable[[str], str]) -> Layers:
    layers: Layers = {}
    for call in record.calls:
        calls = layers.setdefault(name_of(call.path), [])
        if call.number == len(calls):  # Of two layers that come to one name, the first keeps it.
            calls.append(Side(record.layers[call.path], call))
    return layers


def _renamed(path: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        path = f".{path}.".replace(f".{old}.", f".{new}." if new else ".")[1:-1]
    return path


def _wrappers(a: list[str], b: list[str]) -> tuple[str, str]:
    """The first names to pass over on each side, so that the most paths agree."""
    votes: Counter[tuple[str, str]] = Counter({("", ""): 0})
    prefixes: dict[str, list[str]] = {}
    for prefix, rest in (cut for path in a for cut in _cuts(path)):
        prefixes.setdefault(rest, []).append(prefix)
    for prefix, rest in (cut for path in b for cut in _cuts(path)):
        votes.update((other, prefix) for other in prefixes.get(rest, ()))
    return min(votes, key=lambda pair: (-votes[pair], len("".join(pair))))


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """A number tells blocks apart, so it is no wrapper's name."""
    names = path.split(".")
    for count in range(min(len(names), _MOST_WRAPPERS + 1) * (path != ROOT)):
        if count and names[count - 1].isdecimal():
            return
        yield "".join(f"{name}." for name in names[:count]), ".".join(names[count:])


def _part_names(name: str, fused: Mapping[str, list[str]]) -> list[str]:
    ending = next((ending for ending in fused if f".{name}".endswith(f".{ending}")), None)
    return [] if ending is None else [name.removesuffix(ending) + part for part in fused[ending]]


def _unfuse(own: Layers, other: Layers, fused: Mapping[str, list[str]]) -> None:
    """Splits each of our layers whose parts the other side has as layers of their own."""
    for name in [name for name in own if name not in other]:
        names = _part_names(name, fused)
        if not names or not all(part in other and part not in own for part in names):
            continue
        sides, parts = own.pop(name), [other[part][0] for part in names]
        widths = [part.call.outputs[0].width for part in parts]
        if sum(widths) != sides[0].call.outputs[0].width:
            own |= dict.fromkeys(names, sides)  # Their shapes will be reported.
            continue
        layouts = list(_layouts(widths))
        layout = next((layout for layout in layouts if _fits(sides[0], parts, layout)), layouts[0])
        own |= {part: [_part(side, rows) for side in sides] for part, rows in zip(names, layout, strict=True)}


def _layouts(widths: list[int]) -> Iterator[list[np.ndarray]]:
    """Which outputs are each part's: one part after another, or so within each group of heads."""
    for groups in range(1, gcd(*widths) + 1):
        if gcd(*widths) % groups == 0:
            outputs = np.arange(sum(widths)).reshape(groups, -1)
            yield [part.reshape(-1) for part in np.split(outputs, np.cumsum(widths[:-1]) // groups, axis=1)]


def _fits(whole: Side, parts: list[Side], layout: list[np.ndarray]) -> bool:
    """Whether the weights are much alike, as they are even if only one side is quantized."""
    for part, rows in zip(parts, layout, strict=True):
        ours, theirs = _part(whole, rows).layer.weights.get("weight"), part.layer.weights.get("weight")
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return False
        if np.linalg.norm(ours.values - theirs.values) > np.linalg.norm(theirs.values) / 2:
            return False
    return True


def _part(side: Side, outputs: np.ndarray) -> Side:
    """A fused layer's call, as if it had only these outputs."""
    layer, call = side
    width = call.outputs[0].width
    weights = {name: w.rows(outputs) if w.shape[0] == width else w for name, w in layer.weights.items()}
    given = [excerpt.columns(outputs) if excerpt.width == width else excerpt for excerpt in call.outputs]
    return Side(layer._replace(weights=weights), call._replace(outputs=given))


def _match_fused_names(first: Layers, second: Layers, fused: Mapping[str, list[str]]) -> None:
    """Two names for a layer of the same parts, as gate_up_proj and up_gate_proj are, count as one."""
    by_parts = {tuple(_part_names(name, fused)): name for name in first if name not in second}
    for name in [name for name in second if name not in first]:
        if (parts := tuple(_part_names(name, fused))) and parts in by_parts:
            second[by_parts[parts]] = second.pop(name)
