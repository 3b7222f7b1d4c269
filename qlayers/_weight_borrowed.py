"""Puts a weight together again from what a graph hands to an op. See `_forms`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from qlayers._engine import Engine
from qlayers._forms import read_form
from qlayers._framework import Device, Framework, Tensor
from qlayers._mapping.product import Weights
from qlayers._moe.stack import engine_for
from qlayers._recipe import G_IDX
from qlayers._weight_kinds import Mapped, Quantized, Wide
from shared_kernels.formats import Planes

MOST_ENGINES = 8192  # more than the quantized matrices of any model


def borrowed_weight(framework: Framework, form: str, tensors: Sequence[Tensor], address: int) -> Quantized:
    """It multiplies and dequantizes, for one call. `address` is that of the first tensor."""
    kind, names, attributes = _skeleton(framework, form, framework.device(tensors[0]), address)
    held = dict(zip(names, tensors, strict=True))
    weight = object.__new__(kind)
    vars(weight).update(
        attributes,
        _resident=Planes._make(map(held.get, Planes._fields)),
        _input_scale=held.get("input_scale"),
        _sources=held.get("sources"),
        _places=held.get("places"),
    )
    return weight


def borrowed_experts(
    framework: Framework, form: str, gated: bool, tensors: Sequence[Tensor], address: int
) -> Weights:
    """The same for a `Stack`."""
    engine = _stack_engine(framework, form, gated, framework.device(tensors[0]), address)
    return Weights(engine, Planes(**dict(zip(read_form(framework, form).tensors, tensors, strict=True))))


@lru_cache(maxsize=MOST_ENGINES)
def _stack_engine(framework: Framework, form: str, gated: bool, device: Device, address: int) -> Engine:
    recipe, scale_dtype, _ = read_form(framework, form)
    return engine_for(recipe, gated, device, scale_dtype)


@lru_cache(maxsize=MOST_ENGINES)
def _skeleton(
    framework: Framework, form: str, device: Device, address: int
) -> tuple[type[Quantized], list[str], dict[str, Any]]:
    """It holds no tensor. An engine keeps its kernels bound to one weight, so each address has its own."""
    recipe, scale_dtype, names = read_form(framework, form)
    engine = recipe.engine(device, scale_dtype, G_IDX in names)
    attributes = {
        "_framework": framework,
        "_recipe": recipe,
        "_device": device,
        "_act_order": G_IDX in names,
        "_engine": engine,
        "method": engine.method,
        "out_features": recipe.n,
        "in_features": recipe.k,
    }
    return Mapped if "sources" in names else Quantized if recipe.config else Wide, names, attributes
