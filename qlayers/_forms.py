"""A weight as a graph takes it: its tensors, and a form that says how to read them.

A form is text that means the same in every process and holds no value of the weight. So identical
layers share a graph, a cached graph fits any weight of its form, and a reload changes only tensors.
"""

import json
from functools import cache
from typing import NamedTuple

from qlayers._config import get_config
from qlayers._framework import Framework
from qlayers._recipe import Grain, MoTRecipe, Recipe


class Form(NamedTuple):
    recipe: Recipe  # which forces the method, as the resident layout depends on it
    scale_dtype: str
    tensors: list[str]  # the name of each


def form_text(recipe: Recipe, method: str, scale_dtype: str, tensors: list[str]) -> str:
    config = recipe.config and recipe.config.to_dict()
    if config and config["input_scale"] is not None:
        config["input_scale"] = 1.0  # its value is among the tensors
    fields = config, recipe.n, recipe.k, recipe.dtype, method, recipe.grain, recipe.layer
    return json.dumps([*fields, scale_dtype, tensors], separators=(",", ":"))


@cache
def read_form(framework: Framework, text: str) -> Form:
    config, n, k, dtype, method, grain, layer, scale_dtype, tensors = json.loads(text)
    grain = grain and Grain(tuple(grain[0]), *grain[1:])
    kind = MoTRecipe if layer == "mot" else Recipe
    return Form(kind(framework, get_config(config), n, k, dtype, method, grain), scale_dtype, tensors)
