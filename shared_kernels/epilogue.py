"""The gate that can follow a product. Back ends take it as numbers, so none has a name to misread."""

from math import inf, pi, sqrt
from typing import Any, Literal, NamedTuple

GateFunction = Literal["silu", "gelu", "gelu_tanh", "swigluoai"]


class Curve(NamedTuple):
    """`gate * squash(slope * (gate + cubic * gate**3)) * (up + up_offset)`."""

    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    erf: bool = False  # The squash is (1 + erf(z)) / 2, and otherwise the sigmoid.


CURVES: dict[GateFunction, Curve] = {
    "silu": Curve(),
    "gelu": Curve(sqrt(0.5), erf=True),
    "gelu_tanh": Curve(sqrt(8 / pi), cubic=0.044715),  # (1 + tanh(z)) / 2 is sigmoid(2z).
    "swigluoai": Curve(1.702, up_offset=1.0),
}


class Gate(NamedTuple):
    """Joins rows i and i + n / 2 of a product, in float32, as its `curve` says.

    First gate is capped at `limit`, and up is clamped to it on both sides. NaN stays NaN.
    """

    function: GateFunction = "silu"
    limit: float = inf

    @classmethod
    def of(cls, function: Any, limit: float | None) -> "Gate":
        """For a layer's options. With no limit given, gpt-oss's gate has that model's."""
        usual = 7.0 if function == "swigluoai" else inf
        return cls(function, usual if limit is None else float(limit))

    @property
    def curve(self) -> Curve:
        self.check()
        return CURVES[self.function]

    def check(self) -> None:
        if self.function not in tuple(CURVES):
            raise ValueError(f"activation must be one of {', '.join(CURVES)}, got {self.function!r}")
        if not self.limit > 0:
            raise ValueError(f"swiglu_limit must be positive, got {self.limit}")
