"""Listens to a model's layers, and keeps what they took and gave within a size."""

import json
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from qlayers._checkpoints.fused import PackedModules, packed_modules
from qlayers._config.config import activation_format
from qlayers._framework.host import to_array
from qlayers._framework.protocol import Module, Tensor
from qlayers._layers.foreign import described
from qlayers._layers.linear import LinearMixin
from qlayers._models.quantize import check_module
from qlayers._parity.excerpts import Excerpt, Sketch
from qlayers._parity.records import ROOT, Call, Layer, Record, is_record, stored_bytes, write_record
from qlayers._weight.holder import WeightHolder
from qlayers._weight.weight import QuantizedWeight

_HEADER_BYTES = 256  # for what a file has once
_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}  # for those in Paddle's batch norm


@contextmanager
def record(
    layer_type: type[LinearMixin], model: Module, path: Path, max_bytes: int, fused: PackedModules | None
) -> Iterator[None]:
    check_module(layer_type, model)
    if type(max_bytes) is not int or max_bytes < 1:
        raise ValueError(f"max_bytes must be a positive integer, got {max_bytes!r}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file's name")
    if path.exists() and path.stat().st_size and not is_record(path):
        raise FileExistsError(f"{path} exists and is not a record, so it is not replaced")
    path.parent.mkdir(parents=True, exist_ok=True)
    parts = {name: list(names) for name, names in packed_modules(model, fused).items()}
    recorder = _Recorder(layer_type, Record(layer_type._framework.name, parts), max_bytes)
    with ExitStack() as taps:
        for name, module in _named_modules(layer_type, model).items():
            taps.enter_context(_tapped(module, partial(recorder.call, name, module)))
        yield
    if not recorder.record.calls:
        problem = (
            "the model was not called" if recorder.record.is_complete else f"nothing fits in {max_bytes=}"
        )
        raise ValueError(f"there is nothing to write to {path}: {problem}")
    write_record(recorder.record, path)
    if not recorder.record.is_complete:
        last = recorder.record.calls[-1].path
        warnings.warn(f"{path} ends after a call of {last}, as no more fit in {max_bytes=}", stacklevel=3)


def _named_modules(layer_type: type[LinearMixin], model: Module) -> dict[str, Module]:
    """A module that hangs in several places has the first of their paths."""
    found: dict[int, tuple[str, Module]] = {}
    models = layer_type._models

    def visit(path: str, module: Module) -> None:
        if id(module) not in found:
            found[id(module)] = path or ROOT, module
            for name, child in () if models.is_compiled(module) else models.children(module):
                visit(f"{path}.{name}" if path else name, child)

    visit("", model)
    return dict(found.values())


class _Tap:
    """Stands for a module's `forward`. Hooks would turn off torch's fused paths, and so change results."""

    def __init__(self, forward: Callable[..., Any], listen: Callable[..., Any]) -> None:
        self.__wrapped__, self._listen = forward, listen

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._listen(self.__wrapped__, arguments, options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets its own plain `forward`."""
        return getitem, ([self.__wrapped__], 0)


@contextmanager
def _tapped(module: Module, listen: Callable[..., Any]) -> Iterator[None]:
    attributes, tap = module.__dict__, _Tap(module.forward, listen)
    own, attributes["forward"] = attributes.get("forward"), tap
    try:
        yield
    finally:
        if attributes.get("forward") is tap:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own


class _Recorder:
    def __init__(self, layer_type: type[LinearMixin], record: Record, max_bytes: int) -> None:
        self.record, self._layer_type, self._framework = record, layer_type, layer_type._framework
        self._room = max_bytes - _HEADER_BYTES - len(json.dumps(json.dumps(record.fused)))
        self._most_rows = max_bytes  # of a tensor
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def call(
        self, path: str, module: Module, forward: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        if self._layer_type._modes.tracing() or not self.record.is_complete:
            return forward(*arguments, **options)
        is_leaf = isinstance(module, WeightHolder) or not self._layer_type._models.children(module)
        # Read now, since the layer may overwrite them.
        inputs = self._excerpts((arguments, options)) if is_leaf else []
        result = forward(*arguments, **options)
        if outputs := self._excerpts(result):
            with self._lock:
                self._add(path, module, is_leaf, inputs, outputs)
        return result

    def _add(
        self, path: str, module: Module, is_leaf: bool, inputs: list[Excerpt], outputs: list[Excerpt]
    ) -> None:
        record = self.record
        if path not in record.layers:
            record.layers[path] = self._layer(module, is_leaf, inputs, outputs)
            self._room -= stored_bytes(record.layers[path], path)
        record.calls.append(call := Call(path, self._counts[path], inputs, outputs))
        self._counts[path] += 1
        self._room -= stored_bytes(call, path)
        while self._room < 0 and self._halve_rows():
            pass
        if self._room < 0:
            record.is_complete = False
            if not record.calls.pop().number:
                del record.layers[path]

    def _halve_rows(self) -> bool:
        """Whether any tensor had rows to spare."""
        sides = [side for call in self.record.calls for side in (call.inputs, call.outputs)]
        most = max(len(excerpt.values) for side in sides for excerpt in side)
        self._most_rows = max(most // 2, 1)
        for side in sides:
            for index, excerpt in enumerate(side):
                side[index] = excerpt.thinned(self._most_rows)
                self._room += excerpt.values.nbytes - side[index].values.nbytes
        return most > 1

    def _excerpts(self, nest: Any) -> list[Excerpt]:
        if isinstance(nest, tuple | list | Mapping):
            items = nest.values() if isinstance(nest, Mapping) else nest
            return [excerpt for item in items for excerpt in self._excerpts(item)]
        array = self._array(nest)
        return [] if array is None else [Excerpt.of(array).thinned(self._most_rows)]

    def _array(self, tensor: Tensor) -> np.ndarray | None:
        """None for what has no plain real values to read, such as a sparse, nested or meta tensor."""
        if not isinstance(tensor, self._framework.tensor_type):
            return None
        try:
            has_values = self._framework.device(tensor).platform != "meta"
            array = to_array(self._framework, tensor) if has_values else None
        except (RuntimeError, TypeError, ValueError):
            return None
        return None if array is None or array.dtype.kind == "c" else array

    def _layer(self, module: Module, is_leaf: bool, inputs: list[Excerpt], outputs: list[Excerpt]) -> Layer:
        """Its weights are read after its first call, which may have finished loading them."""
        if isinstance(module, WeightHolder):
            return self._own_layer(module)
        weights = {}
        for name, tensor in {**module._buffers, **module._parameters}.items():
            if (array := self._array(tensor)) is not None and array.size:
                if name == "weight" and self._is_k_by_n(module, array.shape, inputs, outputs):
                    array = array.T
                weights[_TORCH_NAMES.get(name, name)] = Sketch.of(array, array.dtype.name)
        return Layer(type(module).__name__, is_leaf, weights)

    def _is_k_by_n(
        self, module: Module, shape: tuple[int, ...], inputs: list[Excerpt], outputs: list[Excerpt]
    ) -> bool:
        """A linear of any class is compared as [N, K]. Only a square one of an unknown class is a guess."""
        if known := described(self._layer_type._models, module):
            return self._framework.transposed != known.transposed
        fits = bool(inputs) and inputs[0].is_float and shape == (inputs[0].width, outputs[0].width)
        return fits and (self._framework.transposed or shape[0] != shape[1])

    def _own_layer(self, layer: Any) -> Layer:
        config, weights = layer.quant_config, self._own_weights(layer)
        activations = config and activation_format(config)
        names = config and config.name, layer.method.name, activations.element.name if activations else None
        return Layer(type(layer).__name__, True, weights, *names, getattr(layer, "top_k", None))

    def _own_weights(self, layer: Any) -> dict[str, Sketch]:
        """The values that our layer computes with, and those of a MoT layer's second expert."""
        weights = {f"{stem}weight": self._sketch(weight) for stem, weight in layer._weights().items()}
        held = layer._weight_parameters()
        for name, tensor in {**layer._buffers, **layer._parameters}.items():
            is_codes = name in held and not name.endswith(("bias", "input_scale"))
            if not is_codes and (array := self._array(tensor)) is not None and array.size:
                weights[name] = Sketch.of(array, array.dtype.name)
        if (second := getattr(layer, "gen_exp", None)) and not second._pending:
            weights |= {f"gen_exp.{name}": sketch for name, sketch in self._own_weights(second).items()}
        return weights

    def _sketch(self, weight: QuantizedWeight) -> Sketch:
        """Experts are widened one at a time."""
        spec = weight._spec
        matrices = (
            to_array(self._framework, weight._dequantize("float32", e)) for e in range(spec.experts or 1)
        )
        upright = (matrix.T if self._framework.transposed else matrix for matrix in matrices)
        if not spec.experts:
            return Sketch.of(next(upright), spec.dtype)
        values = np.concatenate([Sketch.of(matrix[None], spec.dtype).values for matrix in upright])
        return Sketch((spec.experts, spec.n, spec.k), spec.dtype, values)
