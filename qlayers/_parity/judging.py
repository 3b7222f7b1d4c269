"""Whether two calls of a layer differ by more than rounding explains, and if so why."""

from math import inf, sqrt
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from qlayers._parity.excerpts import Excerpt, Sketch, distance, shared_rows, shrinkage
from qlayers._parity.matching import Side

_ROUNDINGS = 4  # that a layer may make, each of its dtype's unit roundoff
_GAIN = 8  # how much a layer, or the code between two, may magnify an error that it is given
_BARE_GAIN = 32  # the same for a layer with no weights, such as attention's core
_SLOPE = 3  # Activations are at most about this steep.
_FP8_SUMS = 2.0**-8  # The FP8 tensor cores keep 14 bits of a running sum.

Cause = Literal["weights", "input", "layer"]


class Difference(NamedTuple):
    """Of one tensor. Errors are relative, and None where the two could not be compared."""

    name: str
    a: Excerpt | Sketch
    b: Excerpt | Sketch
    error: float | None
    allowed: float

    @property
    def is_excessive(self) -> bool:
        return self.error is not None and self.error > self.allowed

    @property
    def is_misshapen(self) -> bool:
        return self.error is None and np.prod(self.a.shape) != np.prod(self.b.shape)

    @property
    def is_mistyped(self) -> bool:
        return ("float" in self.a.dtype) != ("float" in self.b.dtype)

    def __str__(self) -> str:
        if self.is_mistyped:
            return f"its {self.name} has the dtypes {self.a.dtype} and {self.b.dtype}"
        if self.error is None:
            return f"its {self.name} has the shapes {list(self.a.shape)} and {list(self.b.shape)}"
        if self.error == inf:
            return f"its {self.name} differs in integers, NaNs or infinities"
        return f"its {self.name} differs by {self.error:.1e} where {self.allowed:.1e} is allowed"


class Verdict(NamedTuple):
    weight_error: float | None
    input_error: float | None
    output_error: float | None
    allowed: float  # of the output
    cause: Cause | None  # None if the calls agree
    reason: str | None


def judge(a: Side, b: Side, noise: float, tolerance: float, is_result: bool) -> Verdict:
    """`noise` is the largest error among the earlier calls. `is_result` if the models end alike with it."""
    own = _rounding(a, b) + tolerance
    most = max(min(2.5 * noise, 1.0), 0.5, tolerance)  # Unrelated values are 1.4 apart, and never pass.
    inputs = _differences("input", a.call.inputs, b.call.inputs, min(_GAIN * noise + own, most))
    is_exact = bool(inputs) and all(difference.error == 0 for difference in inputs)
    # Codes stand for values only with their scales, so inputs that come quantized are not judged.
    inputs = [] if any(map(_is_codes, a.call.inputs[:1] + b.call.inputs[:1])) else inputs
    input_error = inputs[0].error if inputs else None
    given = (
        max([input_error, *(d.error or 0.0 for d in inputs if not d.is_excessive)])
        if input_error is not None
        else noise
    )
    allowed = min(own + (0.0 if is_exact else _gain(a) * given + _requantizing(a, b)), most)
    outputs = _differences("output", a.call.outputs, b.call.outputs, allowed)
    if not is_exact:  # Further integers, such as a router's choices, may flip. Their use will show that.
        outputs[1:] = [difference for difference in outputs[1:] if "float" in difference.a.dtype]
    weights = _weight_differences(a, b, tolerance)
    cause, reason = _blame(a, b, weights, inputs, outputs, is_result) or (None, None)
    return Verdict(_largest(weights), input_error, _largest(outputs), allowed, cause, reason)


def _gain(side: Side) -> float:
    layer, (_, _, inputs, outputs) = side
    if layer.weights or not layer.is_leaf:
        return _GAIN
    if len(inputs) != 1 or not inputs[0].is_float or inputs[0].values.shape != outputs[0].values.shape:
        return _BARE_GAIN
    # An activation may drop most of its input and keep the error.
    return min(_SLOPE * max(shrinkage(inputs[0].values, outputs[0].values), 1), _BARE_GAIN)


def _blame(
    a: Side,
    b: Side,
    weights: list[Difference],
    inputs: list[Difference],
    outputs: list[Difference],
    is_result: bool,
) -> tuple[Cause, str] | None:
    """Further inputs, and tensors other than weights and biases, may differ by convention alone.

    So they are blamed only for an output that differs.
    """
    if inputs and inputs[0].is_excessive:
        return "input", str(inputs[0])
    is_leaf = a.layer.is_leaf and b.layer.is_leaf
    # What other modules return may differ by convention, and the next layer's input shows if it matters.
    is_result &= bool(outputs[0].a.shape and outputs[0].b.shape)  # One model may return a loss first.
    is_unlike = ((is_leaf or is_result) and outputs[0].is_misshapen) or (is_result and outputs[0].is_mistyped)
    symptom = outputs[0] if is_unlike else next((d for d in outputs if d.is_excessive), None)
    for weight in weights:
        is_certain = weight.is_excessive and weight.name.endswith(("weight", "bias"))
        if is_certain or (symptom and (weight.is_excessive or weight.is_misshapen)):
            return "weights", f"{weight}{_origins(a, b, weight)}"
    if symptom is None:
        return None
    if unlike := next((d for d in inputs if d.is_excessive or d.is_misshapen), None):
        return "input", str(unlike)
    if _routes_differ(a, b):
        return "input", f"its router's logits, though close, rank the experts differently, and {symptom}"
    agreed = "its input agrees" if is_leaf else "the layers before it and inside it agree"
    if alone := sorted((a.layer.weights.keys() ^ b.layer.weights.keys()) - {"bias"}):
        agreed += f"; only one side has {', '.join(alone[:4])}, which could not be compared"
    elif weights:
        agreed += ", as do its weights"
    return (
        "layer",
        f"{symptom}, though {agreed}{_contrast('activations', a.layer.activations, b.layer.activations)}",
    )


def _routes_differ(a: Side, b: Side) -> bool:
    if not (top_k := a.layer.top_k) or len(a.call.inputs) != 2 or len(b.call.inputs) != 2:
        return False
    logits = shared_rows(a.call.inputs[1], b.call.inputs[1]) or ()
    chosen = [np.sort(np.argsort(-rows.astype(np.float32), kind="stable")[:, :top_k]) for rows in logits]
    return bool(chosen) and not np.array_equal(chosen[0], chosen[1])


def _origins(a: Side, b: Side, weight: Difference) -> str:
    if a.layer.scheme and a.layer.scheme == b.layer.scheme and weight.a.dtype != weight.b.dtype:
        return (
            f"; quantizing in {weight.a.dtype} and in {weight.b.dtype} gives different codes, "
            "so load one quantized checkpoint on both sides"
        )
    return _contrast("schemes", a.layer.scheme, b.layer.scheme)


def _contrast(what: str, a: str | None, b: str | None) -> str:
    return "" if a == b else f"; the {what} are {a or 'float'} and {b or 'float'}"


def _largest(differences: list[Difference]) -> float | None:
    return max((d.error for d in differences if d.error is not None), default=None)


def _differences(kind: str, a: list[Excerpt], b: list[Excerpt], allowed: float) -> list[Difference]:
    """Of the first tensors, and of the others only where both sides have as many."""
    pairs = list(zip(a, b, strict=False))[: None if len(a) == len(b) else 1]
    return [
        Difference(f"{kind} {index + 1}" if index else kind, x, y, _error(x, y), allowed)
        for index, (x, y) in enumerate(pairs)
    ]


def _error(a: Excerpt, b: Excerpt) -> float | None:
    if a.is_float != b.is_float or (rows := shared_rows(a, b)) is None:
        return None
    if a.is_float:
        return distance(*rows)
    return 0.0 if np.array_equal(*rows) else inf


def _weight_differences(a: Side, b: Side, tolerance: float) -> list[Difference]:
    """Among those of the same name. No bias is the same as one of zeros."""
    first, second = dict(a.layer.weights), dict(b.layer.weights)
    for own, other in (first, second), (second, first):
        if "bias" in own and "weight" in other:
            other.setdefault("bias", own["bias"]._replace(values=np.zeros_like(own["bias"].values)))
    differences = []
    for name, x in first.items():
        if y := second.get(name):
            error = distance(x.values, y.values) if x.shape == y.shape else None
            differences.append(Difference(name, x, y, error, _ROUNDINGS * _roundoff(x, y) + tolerance))
    return differences


def _is_codes(excerpt: Excerpt) -> bool:
    return excerpt.dtype in ("int8", "uint8") or "float8" in excerpt.dtype


def _roundoff(*kept: Excerpt | Sketch) -> float:
    """Of the coarsest float type among them. Finer ones than float32 count as that."""
    names = {"float32", *(item.dtype for item in kept)} & {"float32", "float16", "bfloat16"}
    return max(float(ml_dtypes.finfo(name).eps) / 2 for name in names)


def _rounding(*sides: Side) -> float:
    """What a layer may add by itself: its roundings, and those of a float32 sum over its input."""
    tensors = [excerpt for _, call in sides for excerpt in call.inputs + call.outputs]
    weights = [sketch for layer, _ in sides for sketch in layer.weights.values()]
    terms = max(excerpt.width for _, call in sides for excerpt in call.inputs or call.outputs)
    short_sums = any(layer.method == "cuda" and "float8" in str(layer.activations) for layer, _ in sides)
    return (
        _ROUNDINGS * _roundoff(*tensors, *weights)
        + 2 * _roundoff() * (8 + sqrt(terms))
        + short_sums * _FP8_SUMS
    )


def _requantizing(a: Side, b: Side) -> float:
    """The least difference between inputs can send a quantized activation to the next code."""
    if (element := a.layer.activations) is None or element != b.layer.activations:
        return 0.0
    return 2.0**-4 if element == "int8" else float(ml_dtypes.finfo(element).eps) / 2
