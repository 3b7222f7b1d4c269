"""Puts a weight together again from what a graph hands to an op. See `_forms`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from qlayers._engines.engine import Engine, ExpertWeights
from qlayers._framework.protocol import Device, Framework, Tensor
from qlayers._weight.spec import G_IDX
from qlayers._weight.stack import engine_for
from qlayers._weight.traced import read_traced
from qlayers._weight.weight import ColumnPermutedWeight, EngineFloatWeight, EngineWeight
from shared_kernels.formats import QuantTensors

MOST_ENGINES = 8192  # more than the quantized matrices of any model


def borrowed_weight(framework: Framework, form: str, tensors: Sequence[Tensor], address: int) -> EngineWeight:
    """It multiplies and dequantizes, for one call. `address` is that of the first tensor."""
    kind, names, attributes = _skeleton(framework, form, framework.device(tensors[0]), address)
    held = dict(zip(names, tensors, strict=True))
    weight = object.__new__(kind)
    vars(weight).update(
        attributes,
        _resident=QuantTensors._make(map(held.get, QuantTensors._fields)),
        _input_scale=held.get("input_scale"),
        _sources=held.get("sources"),
        _places=held.get("places"),
    )
    return weight


def borrowed_experts(
    framework: Framework, form: str, gated: bool, tensors: Sequence[Tensor], address: int
) -> ExpertWeights:
    """The same for a `Stack`."""
    engine = _stack_engine(framework, form, gated, framework.device(tensors[0]), address)
    return ExpertWeights(
        engine, QuantTensors(**dict(zip(read_traced(framework, form).tensors, tensors, strict=True)))
    )


@lru_cache(maxsize=MOST_ENGINES)
def _stack_engine(framework: Framework, form: str, gated: bool, device: Device, address: int) -> Engine:
    spec, scale_dtype, _ = read_traced(framework, form)
    return engine_for(spec, gated, device, scale_dtype)


@lru_cache(maxsize=MOST_ENGINES)
def _skeleton(
    framework: Framework, form: str, device: Device, address: int
) -> tuple[type[EngineWeight], list[str], dict[str, Any]]:
    """It holds no tensor. An engine keeps its kernels bound to one weight, so each address has its own."""
    spec, scale_dtype, names = read_traced(framework, form)
    engine = spec.engine(device, scale_dtype, G_IDX in names)
    attributes = {
        "_framework": framework,
        "_spec": spec,
        "_device": device,
        "_act_order": G_IDX in names,
        "_engine": engine,
        "method": engine.method,
        "out_features": spec.n,
        "in_features": spec.k,
    }
    return (
        ColumnPermutedWeight if "sources" in names else EngineWeight if spec.config else EngineFloatWeight,
        names,
        attributes,
    )
