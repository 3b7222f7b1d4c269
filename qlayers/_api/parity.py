"""The part of the parity tool that needs no framework."""

import os
from collections.abc import Iterable, Mapping
from typing import Any


def assert_parity(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    skip: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    tolerance: float = 0.0,
) -> dict[str, Any]:
    """Compares two files from `record` as `qlayers compare` does, and returns that command's JSON report.

    If a layer diverges, it raises an `AssertionError` that names the first one and the cause.

    Args:
        a: The record to compare with. Layers are reported by its paths.
        b: The other record.
        skip: Patterns of layers to leave out, as `quantize_model` takes them. Default: none.
        rename: Names in b's paths, to those that a has for them, as in `{"ffn": "mlp"}`. Default: none.
        tolerance: A further relative error that each layer may add. Default: 0.

    Example:
        >>> import qlayers
        >>> model, x = nn.Sequential(nn.Linear(256, 64), nn.ReLU()), randn(3, 256)
        >>> with ql.record(model, "float.safetensors"):
        ...     y = model(x)
        >>> with ql.record(ql.quantize_model(model, "wint4"), "int4.safetensors"):
        ...     y = model(x)
        >>> qlayers.assert_parity("float.safetensors", "int4.safetensors")
        Traceback (most recent call last):
        AssertionError: First divergence: 0
        Cause: weights. Its weight differs by ...
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    from qlayers._parity.comparison import compare, conclusion

    report = compare(a, b, [skip] if isinstance(skip, str) else list(skip), rename or {}, tolerance)
    if not report["ok"]:
        raise AssertionError("\n".join(conclusion(report)))
    return report
