"""A weight as a graph takes it: its tensors, and a form that says how to read them.

A form is text that means the same in every process and holds no value of the weight. So identical
layers share a graph, a cached graph fits any weight of its form, and a reload changes only tensors.
"""

import json
from functools import cache
from typing import NamedTuple

from qlayers._config.config import get_config
from qlayers._framework.protocol import Framework
from qlayers._weight.spec import MoTWeightSpec, ScaleLayout, WeightSpec


class TracedWeight(NamedTuple):
    spec: WeightSpec  # which forces the method, as the resident layout depends on it
    scale_dtype: str
    tensors: list[str]  # the name of each


def traced_text(spec: WeightSpec, method: str, scale_dtype: str, tensors: list[str]) -> str:
    config = spec.config and spec.config.to_dict()
    if config and config["input_scale"] is not None:
        config["input_scale"] = 1.0  # its value is among the tensors
    fields = config, spec.n, spec.k, spec.dtype, method, spec.scale_layout, spec.layer
    return json.dumps([*fields, scale_dtype, tensors], separators=(",", ":"))


@cache
def read_traced(framework: Framework, text: str) -> TracedWeight:
    config, n, k, dtype, method, scale_layout, layer, scale_dtype, tensors = json.loads(text)
    scale_layout = scale_layout and ScaleLayout(tuple(scale_layout[0]), *scale_layout[1:])
    kind = MoTWeightSpec if layer == "mot" else WeightSpec
    return TracedWeight(
        kind(framework, get_config(config), n, k, dtype, method, scale_layout), scale_dtype, tensors
    )
