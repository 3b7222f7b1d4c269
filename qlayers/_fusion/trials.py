"""What a trial run can prove of a module and its linears. No trial changes anything."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import mode
from typing import Any

import numpy as np

from qlayers._calibration.calls import intercepting
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Framework, Module, Tensor
from qlayers._fusion.blocks import ProvenMLP
from qlayers._ops.epilogues import apply_gate
from shared_kernels.epilogue import CURVES, Gate

Groups = list[list[Module]]
LEADING = 2, 3  # With one token, a slice of a result would be contiguous.


def random_input(linears: Sequence[Module]) -> Tensor:
    """What most of them would take."""
    width, layer = mode(one.in_features for one in linears), linears[0]
    values = np.random.default_rng(0).standard_normal((*LEADING, width), np.float32)
    return to_tensor(layer._framework, values.astype(layer._input_dtype), layer._device)


def prove_mlp(block: Module, linears: Sequence[Module]) -> ProvenMLP | None:
    """The linears answer with made-up values, and the last one's input shows what became of them."""
    models = linears[0]._models
    others = [child for _, child in models.children(block) if child not in linears]
    # A trial cannot show a gain of 1, which a reload may change. And later calls check only the children.
    if (
        len(linears) != 3
        or any(map(models.own_tensors, [block, *others]))
        or any(map(models.children, others))
    ):
        return None
    framework, calls, rng = linears[0]._framework, [], np.random.default_rng(0)

    def answer(layer: Module, forward: Any, x: Tensor) -> Tensor:
        shape = *x.shape[:-1], layer.out_features
        sizes = np.where(rng.random(shape) < 0.5, 2, 10 ** rng.uniform(0, 4, shape))  # A clamp would show.
        values = (rng.standard_normal(shape) * sizes).astype(np.float32)
        y = to_tensor(framework, values.copy(), layer._device)
        calls.append((layer, x, values_of(framework, x), y, values))
        return y

    before = values_of(framework, x := random_input(linears))
    try:
        with intercepting(linears, answer):
            result = block(x)
        (one, *of_one), (other, *of_other), (down, _, hidden, y, made_up) = calls
    except Exception:  # It takes other arguments, or calls its linears in other ways.
        return None
    takes_x = all(given is x and np.array_equal(seen, before) for given, seen, *_ in (of_one, of_other))
    if not (takes_x and result is y and np.array_equal(values_of(framework, y), made_up)):
        return None
    if len({one, other, down}) < 3 or not of_one[-1].shape == of_other[-1].shape == hidden.shape:
        return None
    halves = {one: of_one[-1], other: of_other[-1]}
    for gate, up in (one, other), (other, one):
        both = to_tensor(framework, np.concatenate([halves[gate], halves[up]], -1), gate._device)
        for activation in CURVES:
            expected = values_of(framework, apply_gate(framework, both, Gate(activation)))
            if (abs(hidden - expected) <= 1e-5 * (abs(expected) + np.abs(halves[up]))).all():
                return ProvenMLP(gate, up, down, activation)
    return None


def sharing_inputs(linears: Sequence[Module], call: Callable[[], Any]) -> tuple[Any, Groups]:
    """Makes the call. The linears of a group each ran once, on the same tensor with the same values."""
    framework, seen = linears[0]._framework, defaultdict(list)

    def note(layer: Module, forward: Any, *arguments: Any, **options: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 and not options else None
        is_tensor = isinstance(x, framework.tensor_type)
        seen[layer].append((x, values_of(framework, x).tobytes()) if is_tensor else None)
        return forward(*arguments, **options)

    with intercepting(linears, note):
        result = call()
    groups = defaultdict(list)
    for layer, (first, *more) in seen.items():
        if first and not more:
            groups[id(first[0]), first[1]].append(layer)
    return result, [layers for layers in groups.values() if layers[1:]]


def takes_slices(linears: Sequence[Module], call: Callable[[], Any], result: Any) -> bool:
    """Whether the call gives this result again when these linears return parts of wider tensors."""
    framework = linears[0]._framework

    def sliced(layer: Module, forward: Any, x: Tensor) -> Tensor:
        y = forward(x)
        others = framework.ops.full(y.shape, 100, framework.dtype(y), y)
        return framework.ops.concat([others, y], -1)[..., y.shape[-1] :]

    with intercepting(linears, sliced):
        return gives_again(framework, call, result)


def gives_again(framework: Framework, call: Callable[[], Any], result: Any) -> bool:
    expected = [values_of(framework, tensor) for tensor in _tensors_in(framework, result)]
    try:
        found = [values_of(framework, tensor) for tensor in _tensors_in(framework, call())]
    except Exception:
        return False
    return bool(expected) and len(found) == len(expected) and all(map(_is_near, found, expected))


def _is_near(found: np.ndarray, expected: np.ndarray) -> bool:
    """Other strides may take other kernels, which round differently."""
    norm = np.linalg.norm
    return found.shape == expected.shape and bool(norm(found - expected) <= 0.02 * norm(expected))


def values_of(framework: Framework, tensor: Tensor) -> np.ndarray:
    return to_array(framework, framework.copy(tensor, dtype="float32"))


def _tensors_in(framework: Framework, result: Any) -> Iterator[Tensor]:
    if isinstance(result, framework.tensor_type):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(framework, item)
