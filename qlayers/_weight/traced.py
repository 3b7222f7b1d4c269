"""Puts a weight together again from what a graph hands to an op: its tensors and its form.

A form is text that means the same in every process and holds no value of the weight. So identical
layers share a graph, a cached graph fits any weight of its form, and a reload changes only tensors.
The form of some rows of a joined weight is `start:stop:` and then that weight's.
"""

import json
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from qlayers._framework.protocol import Device, Framework, Tensor
from qlayers._weight.engine import EngineWeight
from qlayers._weight.joined import rows_of
from qlayers._weight.spec import G_IDX, INVARIANT_MARK, WeightSpec
from qlayers._weight.stack import ExpertStack
from shared_kernels.formats import QuantTensors
from shared_kernels.gpu.driver import ARCH_VARIABLE

MOST_ENGINES = 8192  # more than the quantized matrices of any model


class TracedForm(NamedTuple):
    spec: WeightSpec
    scale_dtype: str
    tensors: list[str]  # the name of each
    rows: slice | None = None


def whole_form(form: str) -> str:
    return form[form.index("[") :]


@cache
def read_traced(framework: Framework, form: str) -> TracedForm:
    if (whole := whole_form(form)) != form:
        joined, (start, stop) = read_traced(framework, whole), map(int, form.split(":")[:2])
        return joined._replace(spec=joined.spec._replace(n=stop - start), rows=slice(start, stop))
    scale_dtype, tensors, *fields = json.loads(form.removesuffix(INVARIANT_MARK))
    spec = WeightSpec.from_plain(framework, *fields)._replace(invariant=form.endswith(INVARIANT_MARK))
    return TracedForm(spec, scale_dtype, tensors)


def borrowed_weight(framework: Framework, form: str, tensors: Sequence[Tensor]) -> EngineWeight:
    """It multiplies and dequantizes, for one call."""
    if form[0] != "[":
        spec, _, _, rows = read_traced(framework, form)
        assert rows
        return rows_of(borrowed_weight(framework, whole_form(form), tensors), spec, rows)
    place = framework.device(tensors[0]), framework.address(tensors[0]), os.environ.get(ARCH_VARIABLE)
    skeleton, names = _skeleton(framework, form, *place)
    held, weight = dict(zip(names, tensors, strict=True)), object.__new__(type(skeleton))
    vars(weight).update(
        vars(skeleton),
        _resident=QuantTensors._make(map(held.get, QuantTensors._fields)),
        _input_scale=held.get("input_scale"),
        _sources=held.get("sources"),
        _places=held.get("places"),
    )
    return weight


@lru_cache(maxsize=MOST_ENGINES)
def _skeleton(
    framework: Framework, form: str, device: Device, address: int, pose: str | None
) -> tuple[EngineWeight, list[str]]:
    """It holds no tensor. An engine keeps its kernels bound to one weight, so each address has its own."""
    spec, scale_dtype, names, _ = read_traced(framework, form)
    weight = (ExpertStack if spec.experts else EngineWeight)(spec, device, scale_dtype, G_IDX in names)
    return weight, names
