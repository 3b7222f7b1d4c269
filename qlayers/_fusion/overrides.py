"""How `fuse` comes between a module and its own forward, and notices that a module has changed."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from types import BuiltinFunctionType, FunctionType
from typing import Any

from qlayers._framework.protocol import Models, Module
from qlayers._layers.siblings import is_bare
from shared_kernels.epilogue import Gate


class Override:
    """A module that has one as its `_fusion` is of a subclass, whose calls go to `run`."""

    def __init__(self, models: Models) -> None:
        self._models, self._is_changed = models, False
        self._bookkeeping = _framework_attributes(models.module_type)  # now, as Dynamo cannot trace `dir`

    def install(self, module: Module) -> None:
        self._tried_forward = type(module).forward  # A library may patch the class later.
        if "_fusion" not in vars(module):
            module.__class__ = _fused_class(module.__class__)
        module.__dict__["_fusion"] = self

    def remove(self, module: Module) -> None:
        if "_qlayers_gates" in vars(type(module)):
            module.__class__ = type(module).__base__
            del module.__dict__["_fusion"]
        else:  # Another library's subclass lies over ours, which must stay and do nothing.
            module.__dict__["_fusion"] = Override(self._models)

    def run(self, module: Module, forward: Callable[..., Any], arguments: Any, options: Any) -> Any:
        return forward(module, *arguments, **options)

    def note(self, name: str, value: Any) -> None:
        """An attribute may steer the module's forward. Its children and its mode are checked at each call."""
        if not (isinstance(value, self._models.module_type) or name in self._bookkeeping):
            self._is_changed = True

    def gates(self) -> dict[Module, Gate]:
        """For `warmup`."""
        return {}


class Children:
    """A module's children as a trial saw them."""

    def __init__(self, models: Models, module: Module) -> None:
        self._models = models
        self._known = [(child, type(child), type(child).forward) for _, child in models.children(module)]
        self._settings = [one for child, *_ in self._known for one in _settings(models, child)]

    def are_as_tried(self, module: Module) -> bool:
        """An adapter or a hook must see what it is there for, and training may bring dropout."""
        children = [child for _, child in self._models.children(module)]
        if module.training or len(children) != len(self._known):
            return False
        for child, (known, kind, forward) in zip(children, self._known, strict=True):
            if child is not known or type(child) is not kind or child.training:
                return False
            if kind.forward is not forward or not is_bare(self._models, child):
                return False
        return all(getattr(child, name, None) == value for child, name, value in self._settings)


def _settings(models: Models, module: Module) -> list[tuple[Module, str, object]]:
    """The attributes of a module with no state, such as an activation, whose work a kernel may take over."""
    if any(True for _ in (*models.children(module), *models.own_tensors(module))):
        return []
    own = vars(module).keys() - _framework_attributes(models.module_type)
    values = ((module, name, vars(module)[name]) for name in sorted(own))
    return [
        one for one in values if isinstance(one[2], float | int | str | FunctionType | BuiltinFunctionType)
    ]


@cache
def _framework_attributes(module_type: type) -> frozenset[str]:
    return frozenset([*dir(module_type()), "_is_hf_initialized"]) - {"forward"}


@cache
def _fused_class(plain: Any) -> type:
    """It goes by the plain class's name, which libraries read. Copies and pickles are of the plain class."""

    @wraps(plain.forward)
    def forward(self: Module, *arguments: Any, **options: Any) -> Any:
        return self._fusion.run(self, plain.forward, arguments, options)

    vars(forward)["__signature__"] = signature(plain.forward)  # Paddle does not look behind `wraps`.

    def gates(self: Module) -> dict[Module, Gate]:
        return self._fusion.gates()

    def __setattr__(self: Module, name: str, value: Any) -> None:
        self._fusion.note(name, value)
        plain.__setattr__(self, name, value)

    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_fusion"}
        return object.__new__, (plain,), state

    special = {"__setattr__": __setattr__, "__reduce_ex__": __reduce_ex__}
    members = {"forward": forward, "_qlayers_gates": gates, **special}
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    return type(plain)(plain.__name__, (plain,), members | names)
