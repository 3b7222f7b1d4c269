"""Keeps a model that a load has only half changed from running.

Holding the old weights until the end would double a load's memory, so there is no going back. Instead every
module has a hook that raises, from before the first change until after the last.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from qlayers._framework.protocol import Models, Module
from qlayers._models.quantize import modules_of

_HOOK = -1  # Both frameworks number their own hooks from 0.


@contextmanager
def refusing_to_run(models: Models, model: Module) -> Iterator[None]:
    """The model refuses to run inside the block, and ever after if that does not reach its end."""
    # A module that holds nothing, such as an activation, may be part of other models too.
    _guard(
        module for module in modules_of(models, model) if module._parameters or any(models.children(module))
    )
    yield
    for module in reversed(list(modules_of(models, model))):
        module._forward_pre_hooks.pop(_HOOK, None)


@contextmanager
def unguarded(models: Models, model: Module) -> Iterator[None]:
    """Lifts the hooks of an earlier load from the model's parts, where they would stop a swap."""
    guarded = [m for m in modules_of(models, model) if m is not model and _HOOK in m._forward_pre_hooks]
    try:
        for module in guarded:
            del module._forward_pre_hooks[_HOOK]
        yield
    finally:
        _guard(guarded)


def check_not_half_loaded(models: Models, model: Module) -> None:
    if any(_HOOK in module._forward_pre_hooks for module in modules_of(models, model)):
        _refuse()


def _guard(modules: Iterable[Module]) -> None:
    for module in modules:
        module._forward_pre_hooks[_HOOK] = _refuse


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "load_checkpoint was interrupted, so this model holds parts of two checkpoints; load it again"
    )
