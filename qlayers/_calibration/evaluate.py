"""Measures what quantizing cost a model, on a user's own batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf, sqrt
from typing import Any

import numpy as np

from qlayers._calibration.calls import Batch, evaluating, intercepting, listed
from qlayers._framework.host import to_array
from qlayers._framework.protocol import Framework, Models, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._models.experts import holds_fused_experts
from qlayers._models.quantize import check_module, modules_of
from qlayers._weight.holder import WeightHolder

_ROWS_AT_ONCE = 64  # of logits in float64


@dataclass(frozen=True)
class Evaluation:
    """How far a quantized model is from its float original. `ql.evaluate` makes one.

    Attributes:
        kl: The mean KL divergence from the float model's distribution, in nats, with the last axis of the
            output taken as logits.
        error: The norm of the error in that output, over the norm of the float model's output.
        layers: The same ratio for each quantized layer on the float model's inputs, by path, worst first.
    """

    kl: float
    error: float
    layers: dict[str, float]


def evaluate(
    layer_type: type[LinearMixin], model: Module, original: Module, batches: Iterable[Any]
) -> Evaluation:
    framework, models = layer_type._framework, layer_type._models
    check_module(layer_type, model)
    check_module(layer_type, original)
    feeds = listed(framework, batches, "batches")
    twins = {id(floats): (path, layer, floats) for path, layer, floats in _twins(models, model, original)}
    if not twins:
        raise ValueError(
            "expected a quantized model and then its float original, but no layers are such a pair"
        )
    squares: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def compare(batch: Batch, module: Module, forward: Any, /, *arguments: Any, **options: Any) -> Any:
        path, layer, _ = twins[id(module)]
        # The float layer goes last, in case it changes its arguments.
        found, exact = layer(*arguments, **options), forward(*arguments, **options)
        squares[path] += _squares(_rows(framework, batch, exact, path), _rows(framework, batch, found, path))
        return exact

    divergence, tokens = 0.0, 0
    with (
        evaluating([*modules_of(models, model), *modules_of(models, original)]),
        layer_type._modes.inference()(),
    ):
        for batch in feeds:
            with (
                layer_type._modes.forked_random(),  # A model may draw noise, and both must get the same.
                intercepting([floats for *_, floats in twins.values()], partial(compare, batch)),
            ):
                exact = _rows(framework, batch, batch.feed(original))
            found = _rows(framework, batch, batch.feed(model))
            squares[None] += _squares(exact, found)
            divergence, tokens = divergence + _divergence(exact, found), tokens + len(exact)
    whole = _ratio(*squares.pop(None))
    errors = {str(path): _ratio(*pair) for path, pair in squares.items()}
    return Evaluation(
        divergence / max(tokens, 1), whole, dict(sorted(errors.items(), key=lambda item: -item[1]))
    )


def _twins(
    models: Models, model: Module, original: Module, prefix: str = ""
) -> Iterator[tuple[str, Module, Module]]:
    """Each quantized layer's path, the layer, and the float module in its place in the original."""
    others = dict(models.children(original))
    for name, child in models.children(model):
        if name not in others or _is_quantized(others[name]):
            continue
        # Stacked experts that became linears are called as one, so they are measured as one.
        parts = modules_of(models, child) if holds_fused_experts(models, others[name]) else [child]
        if any(map(_is_quantized, parts)):
            yield prefix + name, child, others[name]
        else:
            yield from _twins(models, child, others[name], f"{prefix}{name}.")


def _is_quantized(module: Module) -> bool:
    return isinstance(module, WeightHolder) and any(weight.config for weight in module._weights().values())


def _rows(framework: Framework, batch: Batch, output: Any, path: str = "") -> np.ndarray:
    """An output's logits, or else its first tensor, as a float32 matrix without the padding."""
    if isinstance(output, Mapping):
        output = output.get("logits", tuple(output.values()))
    if isinstance(output, tuple | list) and output:
        return _rows(framework, batch, next((item for item in output if _is_no_loss(item)), None), path)
    tensor: Tensor = output
    if not isinstance(output, framework.tensor_type) or not len(tensor.shape):
        raise TypeError(
            f"the model must return a tensor with an axis, or a tuple or dict of them, not {output!r:.80}"
        )
    rows = to_array(framework, tensor).astype(np.float32, copy=False).reshape(-1, tensor.shape[-1])
    return rows if (kept := batch.unpadded(tensor, path)) is None else rows[kept]


def _is_no_loss(item: Any) -> bool:
    return item is not None and getattr(item, "ndim", 1) > 0


def _squares(exact: np.ndarray, found: np.ndarray) -> np.ndarray:
    if exact.shape != found.shape:
        raise ValueError(
            f"the two models differ in shape: one gives {found.shape}, and the other {exact.shape}"
        )
    return np.array([np.square(values).sum(dtype=np.float64) for values in (found - exact, exact)])


def _ratio(error: float, size: float) -> float:
    """A NaN in either model counts as the worst error."""
    return 0.0 if error == 0 else sqrt(error / size) if 0 < size < inf and error < inf else inf


def _divergence(exact: np.ndarray, found: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(exact), _ROWS_AT_ONCE):
        p, q = (_log_softmax(logits[start : start + _ROWS_AT_ONCE]) for logits in (exact, found))
        possible = p != -inf
        total += float(np.exp(p[possible]) @ (p[possible] - q[possible]))
    return total


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
