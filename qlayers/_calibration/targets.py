"""The modules that are calibrated: how each kind turns the calls that it gets into a quantized layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from qlayers._calibration.calls import Batch
from qlayers._calibration.grid import Array
from qlayers._calibration.solver import Moments, solve
from qlayers._calibration.statistics import Arrays, Pair, heaviest_token, suffice
from qlayers._config.config import QuantConfig, activation_format, get_config
from qlayers._engines.fallback.experts import join
from qlayers._framework.arrays import workspace
from qlayers._framework.protocol import Framework, Module, Tensor, check_shape, check_tensor
from qlayers._layers.foreign import float_matrix
from qlayers._layers.linear import LinearMixin
from qlayers._models.experts import Conversion
from qlayers._models.quantize import layer_for
from qlayers._weight.quantize import quantize_by
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import E4M3, FLOAT_DTYPES, spans_rows


class Call(NamedTuple):
    """One batch's arguments to a module."""

    batch: Batch
    arguments: tuple[Any, ...]
    exact: Tensor | None  # the first of them in the float model, unless that went elsewhere


class LastMoments:
    """Layers that take the same inputs one after another, as Q, K and V do, share their moments."""

    def __init__(self) -> None:
        self._kept: tuple[object, Moments] | None = None

    def get(self, fingerprint: object, compute: Callable[[], Moments]) -> Moments:
        if self._kept is None or self._kept[0] != fingerprint:
            self._kept = None  # These are large, so they go before the next are made.
            self._kept = fingerprint, compute()
        return self._kept[1]


class Target(ABC):
    """Float modules that share a weight, and what is to take their place."""

    def __init__(self, framework: Framework, path: str, modules: list[Module], matrix: Tensor) -> None:
        """`matrix` is one of their float weights, on whose device all is computed."""
        self._framework, self._arrays = framework, Arrays(framework, framework.device(matrix))
        self.path, self.modules, self.matrix = path, modules, matrix
        self.owner = modules[0]  # the model's own module, which says where it stands
        self.layers: dict[int, Module] = {}  # by the id of the float module, from the first call on
        self.fitted: Any = None  # what `Fitted` holds for it
        self.wants_calls = True
        self.starved = [path]  # the parts that have had too few tokens so far

    def observe(self, calls: list[Call]) -> None:
        with self._framework.ops.scope(self.matrix), np.errstate(over="ignore", invalid="ignore"):
            self._observe(calls)

    @abstractmethod
    def _observe(self, calls: list[Call]) -> None: ...

    def _turned(self, matrix: Tensor) -> Tensor:
        """From `[N, K]` to the framework's orientation, or back."""
        return matrix.T if self._framework.transposed else matrix

    def _solve(self, spec: WeightSpec, matrix: Tensor, moments: Moments) -> QuantizedWeight[Tensor]:
        """`matrix` is in the framework's orientation."""
        arrays, format = self._arrays, spec.format(spec.dtype)
        weight = arrays.rows(self._turned(matrix).T)
        state = spec.by_name(arrays.plain(format, solve(arrays.xp, format, weight, moments)))
        if spec.config and (scale := spec.config.input_scale):
            state["input_scale"] = arrays.tensor(np.array([scale], np.float32))
        return build_weight(spec, state)


class LinearTarget(Target):
    """The weight is fitted once its calls have brought enough tokens. A static scale covers every call."""

    def __init__(
        self,
        layer_type: type[LinearMixin],
        path: str,
        modules: list[Module],
        spec: WeightSpec,
        last_moments: LastMoments,
    ) -> None:
        super().__init__(layer_type._framework, path, modules, float_matrix(layer_type._models, modules[0]))
        self._layer_type, self._spec, self._last_moments = layer_type, spec, last_moments
        self._early: list[Pair] = []
        self._tokens, self._largest = 0, 0.0

    def _observe(self, calls: list[Call]) -> None:
        spec = self._spec
        fingerprint: list[object] = [self.path] if self._early else []
        for (x, _), largest in self._live(calls):
            self._tokens, self._largest = self._tokens + len(x), max(self._largest, largest)
            fingerprint += [largest, *x.sum(0).tolist()]
        scale = static_scale(spec.config, self._largest)
        pairs = chain(self._early, (pair for pair, _ in self._live(calls)))
        if not self.starved:
            self.fitted._set_input_scale(scale)
        elif suffice(self._tokens, spec.k):
            heaviest = heaviest_token(spec.format(spec.dtype))
            moments = self._last_moments.get(
                (fingerprint, heaviest), lambda: self._arrays.moments(pairs, heaviest)
            )
            self._hold(self._solve(spec._replace(config=scaled(spec.config, scale)), self.matrix, moments))
            self._early, self.starved, self.wants_calls = [], [], scale is not None
        else:
            self._early = [pair for pair in pairs if len(pair.x)]
            self._hold(self.fitted or quantize_by(spec, self.matrix))

    def _live(self, calls: list[Call]) -> Iterator[tuple[Pair, float]]:
        """One batch at a time, as these are copies in float32."""
        name = f"the calibration input of {self.path}"
        for batch, (x, *_), exact in calls:
            check_tensor(self._framework, x, name, FLOAT_DTYPES)
            check_shape(x, name, [*x.shape[:-1], self._spec.k])
            pair, kept = self._arrays.pair(x, exact), batch.unpadded(x, self.path)
            yield self._arrays.live(pair if kept is None else self._arrays.select(pair, kept), self.path)

    def _hold(self, weight: QuantizedWeight[Tensor]) -> None:
        self.fitted = weight
        for linear in self.modules:
            layer = self.layers[id(linear)] = layer_for(self._layer_type, linear, weight)
            del layer.__dict__["forward"]  # It took the float module's, which is being intercepted.


class ExpertsTarget(Target):
    """Fused experts. Each is fitted to its own tokens, weighted as the router weights them."""

    def __init__(self, module: Module, conversion: Conversion) -> None:
        self._conversion, self._layout = conversion, conversion.layout
        self._parts = {(name, shard_id): tensor for name, shard_id, tensor in self._layout.parts(module)}
        self._largest = {"w13": 0.0, "w2": 0.0}  # among each product's inputs, in all calls so far
        framework = conversion.layer_type._framework
        super().__init__(framework, conversion.path, [module], self._parts["w2_weight", "w2"])

    def _observe(self, calls: list[Call]) -> None:
        (module,), config, count = self.modules, self._conversion.config, self._layout.num_experts
        routed = [self._routed(call) for call in calls]
        largest = self._largest
        largest["w13"] = max(largest["w13"], *(self._arrays.live(pair, self.path)[1] for pair, _ in routed))
        first_scale = static_scale(config, largest["w13"])
        if (layer := self.fitted) is None:
            conversion = self._conversion._replace(config=scaled(config, first_scale))
            layer = conversion.blank(module, self._framework.device(self.matrix))
            self.starved = []
            largest["w2"] = max(self._fit_expert(layer, expert, routed) for expert in range(count))
        else:
            largest["w2"] = max(largest["w2"], *(self._largest_middle(e, routed) for e in range(count)))
        for stem, shard_id in (("w13", "w1"), ("w13", "w3"), ("w2", "w2")) if first_scale else ():
            # One scale for all experts is faster than one for each.
            scales = np.full((count, 1), static_scale(config, largest[stem]) or first_scale, np.float32)
            layer._load(f"{stem}_input_scale", scales, shard_id, None)
        layer.process_weights_after_loading()
        self.layers, self.fitted, self.wants_calls = {id(module): layer}, layer, bool(first_scale)

    def _largest_middle(self, expert: int, routed: list[tuple[Pair, Array]]) -> float:
        arrays = self._arrays
        matrices = [arrays.rows(self._parts["w13_weight", shard_id][expert]) for shard_id in ("w1", "w3")]
        tokens = (arrays.select(pair, table[:, expert] != 0).x for pair, table in routed)
        return max(arrays.live(Pair(self._gated(x, matrices, expert), None), self.path)[1] for x in tokens)

    def _routed(self, call: Call) -> tuple[Pair, Array]:
        """A batch's tokens, and `[tokens, experts]` of their routing weights."""
        arrays, count, x = self._arrays, self._layout.num_experts, call.arguments[0]
        pair = arrays.pair(x, call.exact)
        if self._layout.dense:  # Each expert gets every token, already weighted: as zeros if not chosen.
            owners = np.arange(count, dtype=np.float32).repeat(len(x) // count)
            ids = arrays.rows(arrays.tensor(owners[:, None]))
            weights = arrays.xp.sign(abs(pair.x).sum(1))[:, None]
        else:
            ids, weights = map(arrays.rows, call.arguments[1:3])
        xp, table = arrays.xp, weights
        if not self._layout.weighs_all:
            none = xp.zeros_like(weights)
            table = xp.stack([xp.where(ids == expert, weights, none).sum(1) for expert in range(count)], 1)
        if (kept := call.batch.unpadded(x, self.path)) is None:
            return pair, table
        return arrays.select(pair, kept), arrays.select(Pair(table, None), kept).x

    def _fit_expert(self, layer: Module, expert: int, routed: list[tuple[Pair, Array]]) -> float:
        """Loads one expert into `layer`, and returns the largest input of its second product."""
        arrays, name = self._arrays, f"{self.path}.{expert}"
        floats = {
            shard_id: stack[expert] for (stem, shard_id), stack in self._parts.items() if "weight" in stem
        }
        tokens = [arrays.select(pair, table[:, expert] != 0) for pair, table in routed]
        factors = [table[:, expert][table[:, expert] != 0][:, None] for _, table in routed]

        def fit(stem: str, shard_ids: list[str], pairs: Iterable[Pair]) -> list[Array]:
            live = [arrays.live(pair.map(w.__mul__), name)[0] for pair, w in zip(pairs, factors, strict=True)]
            n, k = floats[shard_ids[0]].shape
            spec = WeightSpec(self._framework, layer.quant_config, n, k, self._framework.dtype(self.matrix))
            if suffice(sum(len(pair.x) for pair in live), k):
                moments = arrays.moments(live, heaviest_token(spec.format(spec.dtype)))
                weights = [self._solve(spec, self._turned(floats[one]), moments) for one in shard_ids]
            else:
                self.starved += [name] * (name not in self.starved)
                weights = [quantize_by(spec, self._turned(floats[one])) for one in shard_ids]
            for shard_id, weight in zip(shard_ids, weights, strict=True):
                for part, tensor in weight.state_dict().items():
                    layer._load(stem + part, tensor, shard_id, expert)
                if self._layout.has_bias:
                    layer._load(stem + "bias", self._parts[stem + "bias", shard_id][expert], shard_id, expert)
            return [arrays.rows(self._turned(weight.dequantize())) for weight in weights]

        rounded = fit("w13_", ["w1", "w3"], tokens)
        original = [arrays.rows(floats[shard_id]) for shard_id in ("w1", "w3")]
        middles = [
            Pair(
                self._gated(x, rounded, expert),
                None if exact is None else self._gated(exact, original, expert),
            )
            for x, exact in tokens
        ]
        fit("w2_", ["w2"], middles)
        return max(arrays.live(pair, name)[1] for pair in middles)

    def _gated(self, x: Array, matrices: list[Array], expert: int) -> Array:
        arrays = self._arrays
        halves = [x @ matrix.T for matrix in matrices]
        if not len(x):
            return halves[0]
        if self._layout.has_bias:
            biases = (arrays.rows(self._parts["w13_bias", shard_id][expert]) for shard_id in ("w1", "w3"))
            halves = [half + bias for half, bias in zip(halves, biases, strict=True)]
        sums = arrays.tensor(arrays.xp.concatenate(halves, 1))
        with workspace(self._framework, sums) as space:
            return arrays.rows(join(self._layout.gate, space.array(sums)).tensor)


def static_scale(config: Any, largest: float) -> float | None:
    """For inputs up to `largest`, if the activations have a scale for the whole tensor that was not given."""
    format = activation_format(config)
    if not (format and spans_rows(format) and largest) or config.input_scale:
        return None
    return float(np.float32(largest / format.element.high / (E4M3.high if format.outer_scale else 1)))


def scaled(config: Any, scale: float | None) -> QuantConfig:
    return get_config(config, input_scale=scale) if scale else config
