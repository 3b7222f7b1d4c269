"""Swaps a model's float linears and fused experts for quantized ones."""

import dis
import inspect
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple

from tqdm.auto import tqdm

from qlayers._config.config import ConfigLike, QuantConfig, get_config
from qlayers._framework.protocol import Models, Module
from qlayers._layers.linear import LinearMixin, check_bias, has_own_forward
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models import experts as foreign
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight, quantize_by, spec_for

Rules = Sequence[tuple[str, ConfigLike | None]]  # patterns, of which the first that matches counts


class Place(NamedTuple):
    """Where a linear hangs. It holds no reference to the linear, which is freed once replaced."""

    path: str
    parent: Module
    name: str

    def module(self, models: Models) -> Module:
        return dict(models.children(self.parent))[self.name]


def quantize_model(
    layer_type: type[LinearMixin],
    model: Module,
    config: ConfigLike | None,
    skip: str | Iterable[str],
    overrides: Mapping[str, ConfigLike | None],
    progress: bool | None,
    method: str | None,
    experts_type: type[MoEMixin] | None = None,
) -> None:
    models = layer_type._models
    check_module(layer_type, model)
    if isinstance(model, models.linear_type):
        raise TypeError("a lone linear cannot be replaced in place; use Linear.from_float")
    rules = [
        *((pattern, None) for pattern in ([skip] if isinstance(skip, str) else skip)),
        *overrides.items(),
    ]
    users, default = count_users(models, model), get_config(config)
    mixtures = plan_experts(layer_type, experts_type, model, users, default, rules, method)
    for places, conversion in mixtures:
        conversion.check(places[0].module(models))
    experts = [partial(_swap_experts, models, *mixture) for mixture in mixtures]
    work = plan(models, model, users, default, rules, bool(experts))

    # Floats are freed along the way, so nothing may fail once the swapping has begun.
    swaps = [
        partial(_swap, layer_type, places, _check(layer_type, places, chosen, method), users)
        for places, chosen in work
    ]
    hidden = None if progress is None else not progress
    for swap in tqdm([*experts, *swaps], "Quantizing", unit="layer", disable=hidden, leave=False):
        swap()
    models.finish(model)


def check_module(layer_type: type[LinearMixin], model: Module) -> None:
    if not isinstance(model, layer_type._models.module_type):
        given = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"expected a {layer_type._framework.name} model, got {given}")


def count_users(models: Models, model: Module) -> Counter[int]:
    """By address, how many of the model's modules hold each tensor."""
    return Counter(models.address(t) for m in modules_of(models, model) for t in models.own_tensors(m))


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
    for place, linear in _find(models, model, lambda module: isinstance(module, models.linear_type)):
        sharing[models.address(linear.weight) or id(linear)].append((place, linear))
    paths = [place.path for group in sharing.values() for place, _ in group]
    paths += [place.path for place, _ in _find(models, model, partial(foreign.holds_fused_experts, models))]
    for pattern, _ in configs:
        if paths and not any(_matches(pattern, path) for path in paths):
            _warn(f"the pattern {pattern!r} matches no float linear layer")

    work = []
    for address, group in sharing.items():
        places, linears = [place for place, _ in group], {id(linear): linear for _, linear in group}
        if address and users[address] > len(linears):
            continue  # tied to something that stays float
        if (chosen := _config_for(places, default, configs)) is None:
            continue
        if obstacle := swap_obstacle(models, group, [pattern for pattern, config in configs if config]):
            advice = "" if swap_obstacle(models, group, ["*"]) else "; name it in `overrides` to insist"
            _warn(f"{places[0].path} stays float because {obstacle}{advice}")
        else:
            work.append((places, chosen))
    if default and not work and not has_other_work:
        _warn("no layer was quantized: the model has no float linear that is neither skipped nor tied")
    return work


def plan_experts(
    layer_type: type[LinearMixin],
    experts_type: type[MoEMixin] | None,
    model: Module,
    users: Counter[int],
    default: QuantConfig | None,
    rules: Rules,
    method: str | None,
) -> list[tuple[list[Place], foreign.Conversion]]:
    """The fused experts to quantize, each with every place that uses them."""
    models, sharing, work = layer_type._models, defaultdict(list), []
    for place, module in _find(models, model, partial(foreign.holds_fused_experts, models)):
        sharing[module].append(place)
    for module, places in sharing.items():
        if (config := _config_for(places, default, rules)) is None:
            continue
        layout = foreign.layout_of(layer_type._framework, models, module)
        if any(users[address] > 1 for address in map(models.address, models.own_tensors(module)) if address):
            layout = "its tensors are tied to another module's"
        if isinstance(layout, str) or experts_type is None:
            _warn(f"{places[0].path} stays float because {layout}")
            continue
        work.append((places, foreign.Conversion(experts_type, layout, config, method, places[0].path)))
    return work


def _swap_experts(models: Models, places: list[Place], conversion: foreign.Conversion) -> None:
    layer = conversion.apply(places[0].module(models))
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


def swap_obstacle(models: Models, group: list[tuple[Place, Module]], insisted: list[str]) -> str | None:
    """Why swapping these linears, which share a weight, would change what the model does."""
    weights = {id(linear.weight): linear.weight for _, linear in group}.values()
    if len(weights) > 1 and not all(
        w.is_contiguous() and w.shape == group[0][1].weight.shape for w in weights
    ):
        return "another linear holds a different view of its weight"
    for place, linear in group:
        if has_own_forward(models, linear):
            return "it has a forward of its own"
        if obstacle := models.obstacle(linear):
            return obstacle
        if list(models.children(linear)) or len(list(models.own_tensors(linear))) > 1 + (
            linear.bias is not None
        ):
            return "it holds more than a weight and a bias"
        parent: type = type(place.parent)
        if place.name in _weights_read_by(parent) and not any(_matches(p, place.path) for p in insisted):
            return f"{parent.__name__} reads its weight directly"
    return None


@cache
def _weights_read_by(parent_type: type) -> frozenset[str]:
    """The children whose `.weight` a module's code uses once it is built, as some routers and T5 do."""
    names: set[str] = set()
    for owner in parent_type.__mro__:
        if owner.__module__.startswith(("torch.nn.", "paddle.nn.")):
            continue  # `Models` knows these
        for name, function in vars(owner).items():
            if inspect.isfunction(function) and not re.search("init|reset|tie|load|embeddings", name):
                words = [word.argval for word in dis.get_instructions(inspect.unwrap(function))]
                triples = zip(words, words[1:], words[2:], strict=False)
                names |= {a for a, b, c in triples if b == "weight" and isinstance(a, str) and c != "device"}
    return frozenset(names)


def _check(
    layer_type: type[LinearMixin], places: list[Place], config: QuantConfig, method: str | None
) -> WeightSpec:
    framework, linears = layer_type._framework, [place.module(layer_type._models) for place in places]
    spec = spec_for(framework, linears[0].weight, config, f"the weight of {places[0].path}", method)
    expected = spec.dtype, framework.device(linears[0].weight), spec.n
    for place, linear in zip(places, linears, strict=True):
        if linear.bias is not None:
            check_bias(framework, linear.bias, f"the bias of {place.path}", *expected)
    return spec


def _swap(layer_type: type[LinearMixin], places: list[Place], spec: WeightSpec, users: Counter[int]) -> None:
    linears = [place.module(layer_type._models) for place in places]
    weight = quantize_by(spec, linears[0].weight)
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
            layer = layers[id(linear)] = layer_type(weight, linear.bias)
            layer.training = linear.training
            if linear.bias is not None and users[models.address(linear.bias)] > 1:
                layer._parameters["bias"] = linear.bias
        models.replace(place.parent, place.name, layers[id(linear)])


def _find(
    models: Models, parent: Module, is_wanted: Callable[[Module], bool], prefix: str = ""
) -> Iterator[tuple[Place, Module]]:
    for name, child in models.children(parent):
        if is_wanted(child):
            yield Place(prefix + name, parent, name), child
        else:
            yield from _find(models, child, is_wanted, f"{prefix}{name}.")


def modules_of(models: Models, root: Module) -> Iterable[Module]:
    found, waiting = {}, [root]
    while waiting:
        if id(module := waiting.pop()) not in found:
            found[id(module)] = module
            waiting += [child for _, child in models.children(module)]
    return found.values()


def _matches(pattern: str, path: str) -> bool:
    """A glob matches any run of whole names in the path; "re:" starts a regular expression for all of it."""
    if not isinstance(pattern, str):
        raise TypeError(f"a pattern must be a string, got {pattern!r}")
    if pattern.startswith("re:"):
        return re.fullmatch(pattern[3:], path) is not None
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
