"""Where the names in older pickles live now."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

# A name as a pickle has it, to its present module and name. No row may ever be removed.
MOVED = {
    "_config.QuantConfig": "_config.config.QuantConfig",
    "_methods.Method": "_engines.engine.Method",
    "_moe.pickling._unpickle": "_sharding.sharded._unpickle",
    "_parallel.floats.FloatParts": "_moved.Attributes",
    "_parallel.group.Group": "_sharding.group.Group",
    "_parallel.sharding.Part": "_sharding.shard.Part",
    "_parallel.sharding.Shard": "_sharding.shard.Shard",
    "_parallel.staging.Stage": "_moved.Attributes",
    "_recipe.Grain": "_weight.spec.ScaleLayout",
    "_recipe.MoTRecipe": "_weight.spec.WeightSpec",
    "_recipe.Recipe": "_weight.spec.WeightSpec",
    "_weight._unpickle": "_weight.weight._unpickle",
}


class Attributes:
    """Stands for a class that is gone. The layer that held the object reads its attributes as it opens."""


def install() -> None:
    """Makes each old module importable. Its names are looked up when a pickle asks for them."""
    for old in MOVED:
        while old := old.rpartition(".")[0]:
            module = sys.modules.get(f"qlayers.{old}") or _old_module(f"qlayers.{old}")
            vars(module)["__getattr__"] = lambda name, old=old: _find(f"{old}.{name}")


def _old_module(name: str) -> ModuleType:
    if importlib.util.find_spec(name) if name.count(".") == 1 else None:
        return importlib.import_module(name)
    return sys.modules.setdefault(name, ModuleType(name))


def _find(old: str) -> Any:
    if old not in MOVED:
        raise AttributeError(f"qlayers has no {old}")
    module, _, name = MOVED[old].rpartition(".")
    return getattr(importlib.import_module(f"qlayers.{module}"), name)
