"""Swaps a model's float linears and fused experts for quantized ones."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, Self

from tqdm.auto import tqdm

from qlayers._config.config import ConfigLike, QuantConfig, get_config
from qlayers._framework.protocol import Models, Module, Tensor, some_of
from qlayers._layers.foreign import (
    described,
    float_matrix,
    has_own_forward,
    is_float_linear,
    is_split,
    keeping_forward,
    replacement_obstacle,
)
from qlayers._layers.linear import LinearMixin, check_bias
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models import experts as foreign
from qlayers._weight.holder import WeightHolder
from qlayers._weight.quantize import quantize_by, spec_for
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight

Rules = Sequence[tuple[str, ConfigLike | None]]  # patterns, of which the first that matches counts
_LARGE_SHARE = 0.05


class Choices(NamedTuple):
    """What a user asked to have quantized, and how."""

    config: QuantConfig | None
    skip: list[str]
    overrides: dict[str, QuantConfig | None]
    method: str | None = None

    @classmethod
    def of(
        cls,
        config: ConfigLike | None,
        skip: str | Iterable[str] | None,
        overrides: Mapping[str, ConfigLike | None] | None,
        method: str | None,
    ) -> Self:
        settled = {pattern: get_config(other) for pattern, other in (overrides or {}).items()}
        return cls(get_config(config), [skip] if isinstance(skip, str) else list(skip or ()), settled, method)

    @property
    def rules(self) -> Rules:
        return [*((pattern, None) for pattern in self.skip), *self.overrides.items()]

    @property
    def quantizes(self) -> bool:
        return any((self.config, *self.overrides.values()))


class Place(NamedTuple):
    """Where a linear hangs. It holds no reference to the linear, which is freed once replaced."""

    path: str
    parent: Module
    name: str

    def module(self, models: Models) -> Module:
        return models.child(self.parent, self.name)


class Plan(NamedTuple):
    """What is to be quantized, each with every place that uses it. All of it has been checked."""

    linears: list[tuple[list[Place], WeightSpec]]
    experts: list[tuple[list[Place], foreign.Conversion | foreign.Unstacking]]


# By the path of its first place: a linear's weight, or the layer for some fused experts.
Fitted = Mapping[str, Any]


def quantize_model(
    layer_type: type[LinearMixin],
    model: Module,
    choices: Choices,
    progress: bool | None,
    experts_type: type[MoEMixin] | None = None,
    calibrate: Callable[[Plan], Fitted] | None = None,
) -> None:
    """What `calibrate` does not return is rounded to nearest."""
    models = layer_type._models
    check_module(layer_type, model)
    if is_float_linear(models, model):
        raise TypeError("a lone linear cannot be replaced in place; use Linear.from_float")
    users, default, rules, method = count_users(models, model), choices.config, choices.rules, choices.method
    mixtures = plan_experts(layer_type, experts_type, model, users, default, rules, method)
    for places, conversion in mixtures:
        conversion.check(places[0].module(models))
    work = plan(models, model, users, default, rules, bool(mixtures))
    linears = [(places, _check(layer_type, places, chosen, method)) for places, chosen in work]
    fitted = calibrate(Plan(linears, mixtures)) if calibrate else {}

    # Floats are freed along the way, so nothing may fail once the swapping has begun.
    experts = [partial(_swap_experts, models, *mixture, fitted) for mixture in mixtures]
    swaps = [partial(_swap, layer_type, *linear, users, fitted) for linear in linears]
    hidden = None if progress is None else not progress
    for swap in tqdm([*experts, *swaps], "Quantizing", unit="layer", disable=hidden, leave=False):
        swap()
    models.finish(model)


def check_module(layer_type: type[LinearMixin], model: Module) -> None:
    if not isinstance(model, layer_type._models.module_type):
        given = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"expected a {layer_type._framework.name} model, got {given}")


def identity(models: Models, tensor: Tensor) -> int:
    """Equal for tensors that are tied, even if they have no memory."""
    return models.address(tensor) or id(tensor)


def count_users(models: Models, model: Module) -> Counter[int]:
    """By identity, how many of the model's modules hold each tensor."""
    return Counter(identity(models, t) for m in modules_of(models, model) for t in models.own_tensors(m))


def plan(
    models: Models,
    model: Module,
    users: Counter[int],
    default: QuantConfig | None,
    rules: Rules,
    has_other_work: bool = False,
) -> list[tuple[list[Place], QuantConfig]]:
    """The weights to quantize, each with every place that uses it."""
    configs = [(pattern, get_config(config)) for pattern, config in rules]
    sharing: dict[int, list[tuple[Place, Module]]] = defaultdict(list)
    for place, linear in _find(models, model, partial(is_float_linear, models)):
        sharing[identity(models, linear.weight)].append((place, linear))
    paths = [place.path for group in sharing.values() for place, _ in group]
    paths += [place.path for place, _ in _find(models, model, partial(foreign.holds_fused_experts, models))]
    for pattern, _ in configs:
        if paths and not any(_matches(pattern, path) for path in paths):
            _warn(f"the pattern {pattern!r} matches no float linear layer")

    work = []
    for address, group in sharing.items():
        places, linears = [place for place, _ in group], {id(linear): linear for _, linear in group}
        if users[address] > len(linears):
            continue  # tied to something that stays float
        if (chosen := _config_for(places, None if _is_router(*group[0]) else default, configs)) is None:
            continue
        if obstacle := swap_obstacle(models, group):
            _warn(f"{places[0].path} stays float because {obstacle}")
        else:
            work.append((places, chosen))
    if default and not work and not has_other_work:
        _warn("no layer was quantized: the model has no float linear that is neither skipped nor tied")
    if default and (note := _other_matrices(models, model, users, default, configs)):
        _warn(note)
    return work


def plan_experts(
    layer_type: type[LinearMixin],
    experts_type: type[MoEMixin] | None,
    model: Module,
    users: Counter[int],
    default: QuantConfig | None,
    rules: Rules,
    method: str | None,
) -> list[tuple[list[Place], foreign.Conversion | foreign.Unstacking]]:
    """The fused experts to quantize, each with every place that uses them."""
    models, sharing = layer_type._models, defaultdict(list)
    work: list[tuple[list[Place], foreign.Conversion | foreign.Unstacking]] = []
    for place, module in _find(models, model, partial(foreign.holds_fused_experts, models)):
        sharing[module].append(place)
    for module, places in sharing.items():
        if (config := _config_for(places, default, rules)) is None:
            continue
        layout, path = foreign.layout_of(layer_type._framework, models, module), places[0].path
        if any(users[identity(models, tensor)] > 1 for tensor in models.own_tensors(module)):
            _warn(f"{path} stays float because its tensors are tied to another module's")
        elif experts_type and not isinstance(layout, str):
            work.append((places, foreign.Conversion(experts_type, layout, config, method, path)))
        elif names := foreign.stacked_names(models, module):
            work.append((places, foreign.Unstacking(layer_type, names, config, method, path)))
        else:
            _warn(f"{path} stays float because {layout}")
    return work


def _swap_experts(
    models: Models, places: list[Place], conversion: foreign.Conversion | foreign.Unstacking, fitted: Fitted
) -> None:
    layer = conversion.apply(places[0].module(models), fitted)
    for place in places:
        models.replace(place.parent, place.name, layer)


def _config_for(places: list[Place], default: QuantConfig | None, rules: Rules) -> QuantConfig | None:
    """For a weight that these places share. None if any of them is skipped."""
    wanted = {
        get_config(next((config for pattern, config in rules if _matches(pattern, place.path)), default))
        for place in places
    }
    if None in wanted:
        return None
    if len(wanted) > 1:
        raise ValueError(f"{' and '.join(p.path for p in places)} share a weight but have different configs")
    return wanted.pop()


def swap_obstacle(models: Models, group: list[tuple[Place, Module]]) -> str | None:
    """Why swapping these linears, which share a weight, would change what the model does."""
    weights = {id(linear.weight): linear.weight for _, linear in group}.values()
    if len({described(models, linear) for _, linear in group}) > 1 or (
        len(weights) > 1
        and not all(w.is_contiguous() and w.shape == group[0][1].weight.shape for w in weights)
    ):
        return "another linear holds a different view of its weight"
    for _, linear in group:
        if obstacle := models.obstacle(linear) or replacement_obstacle(models, linear):
            return obstacle
        tensors = list(models.own_tensors(linear))
        if list(models.children(linear)) or len(tensors) > 1 + (linear.bias is not None):
            return "it holds more than a weight and a bias"
    return None


def _is_router(place: Place, linear: Module) -> bool:
    """A router is small, and a rounding there sends a token to another expert."""
    is_beside_experts = place.name in ("gate", "router") and hasattr(place.parent, "experts")
    return is_beside_experts or any(type(one).__name__.endswith("Router") for one in (linear, place.parent))


def _other_matrices(
    models: Models, model: Module, users: Counter[int], default: QuantConfig, rules: Rules
) -> str | None:
    """Names the kinds of untied matrix that no layer of ours takes, if they are a large part of the model."""
    sizes: Counter[str] = Counter()
    total = sum(prod(parameter.shape) for parameter in model.parameters())
    for place, module in _find(models, model, lambda module: True):
        is_known = is_float_linear(models, module) or foreign.holds_fused_experts(models, module)
        if is_known or isinstance(module, WeightHolder) or "embed" in type(module).__name__.lower():
            continue
        for name, tensor in module._parameters.items():
            is_own_matrix = tensor is not None and tensor.ndim > 1 and users[identity(models, tensor)] < 2
            if is_own_matrix and _config_for([place], default, rules):
                sizes[f"{type(module).__name__}.{name}"] += prod(tensor.shape)
    if not sizes or sizes.total() < _LARGE_SHARE * total:
        return None
    kinds = some_of([kind for kind, _ in sizes.most_common()])
    return f"{sizes.total() / total:.0%} of the model stays float because it is in no linear layer: {kinds}"


def _check(
    layer_type: type[LinearMixin], places: list[Place], config: QuantConfig, method: str | None
) -> WeightSpec:
    framework, linears = layer_type._framework, [place.module(layer_type._models) for place in places]
    matrix = float_matrix(layer_type._models, linears[0])
    spec = spec_for(framework, matrix, config, f"the weight of {places[0].path}", method)
    expected = spec.dtype, framework.device(matrix), spec.n
    for place, linear in zip(places, linears, strict=True):
        if linear.bias is not None:
            check_bias(framework, linear.bias, f"the bias of {place.path}", *expected)
    return spec


def _swap(
    layer_type: type[LinearMixin], places: list[Place], spec: WeightSpec, users: Counter[int], fitted: Fitted
) -> None:
    models = layer_type._models
    linears = [place.module(models) for place in places]
    if is_split(models, linears[0]):
        convert = cache(described(models, linears[0]).to_parallel)  # type: ignore[union-attr, arg-type]
        for place, linear in zip(places, linears, strict=True):
            models.replace(place.parent, place.name, convert(linear, spec.config, spec.forced))
        return
    weight = fitted.get(places[0].path) or quantize_by(spec, float_matrix(models, linears[0]))
    replace_linears(layer_type, zip(places, linears, strict=True), weight, users)


def replace_linears(
    layer_type: type[LinearMixin],
    sharers: Iterable[tuple[Place, Module]],
    weight: QuantizedWeight,
    users: Counter[int],
) -> None:
    """Puts layers over `weight` in the places of these float linears. Tied modules and biases stay tied."""
    models = layer_type._models
    layers: dict[int, Module] = {}
    for place, linear in sharers:
        if id(linear) not in layers:
            layer = layers[id(linear)] = layer_for(layer_type, linear, weight)
            if linear.bias is not None and users[models.address(linear.bias)] > 1:
                layer._parameters["bias"] = linear.bias
        models.replace(place.parent, place.name, layers[id(linear)])


def layer_for(layer_type: type[LinearMixin], linear: Module, weight: QuantizedWeight) -> Module:
    """What stands in for a float linear."""
    layer = layer_type(weight, linear.bias)
    # What libraries have noted on the module, such as that it is initialized, still holds.
    vars(layer).update(vars(linear) | vars(layer), training=linear.training)
    if has_own_forward(layer_type._models, linear):
        layer.__class__ = keeping_forward(type(linear), type(layer))  # type: ignore[arg-type]
    return layer


def _find(
    models: Models, parent: Module, is_wanted: Callable[[Module], bool], prefix: str = ""
) -> Iterator[tuple[Place, Module]]:
    """It passes over peft's adapters, which are there to be trained."""
    for name, child in models.children(parent):
        if name not in getattr(type(parent), "adapter_layer_names", ()):
            if is_wanted(child):
                yield Place(prefix + name, parent, name), child
            yield from _find(models, child, is_wanted, f"{prefix}{name}.")


def modules_of(models: Models, root: Module) -> Iterable[Module]:
    found, waiting = {}, [root]
    while waiting:
        if id(module := waiting.pop()) not in found:
            found[id(module)] = module
            waiting += [child for _, child in models.children(module)]
    return found.values()


def head_patterns(models: Models, model: Module) -> list[str]:
    """For a published model's output embedding, and the linears right under it, as a classifier's."""
    if not hasattr(model, "get_output_embeddings"):
        return []
    heads = [model.get_output_embeddings(), *model.children()]
    linears = _find(models, model, partial(is_float_linear, models))
    return [exactly(place.path) for place, linear in linears if linear in heads]


def exactly(path: str) -> str:
    return f"re:{re.escape(path)}"


def _matches(pattern: str, path: str) -> bool:
    """A glob matches any run of whole names in the path; "re:" starts a regular expression for all of it."""
    if not isinstance(pattern, str):
        raise TypeError(f"a pattern must be a string, got {pattern!r}")
    if pattern.startswith("re:"):
        return re.fullmatch(pattern[3:], path) is not None
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
