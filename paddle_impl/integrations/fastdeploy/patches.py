"""Wraps FastDeploy's functions, as it has no hooks for quantization methods."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import Any

from qlayers._fastdeploy.settings import KINDS


@dataclass
class Choice:
    """What `register_fastdeploy` was last asked for."""

    names: tuple[str, ...] = ()
    kinds: tuple[str, ...] = KINDS["all"]
    look_up_theirs: Callable[[str], Any] | None = None

    def their_config(self, name: str, options: dict[str, Any]) -> Any:
        """FastDeploy's own config of this name, or None."""
        try:
            kind = self.look_up_theirs and self.look_up_theirs(name)
        except (ValueError, KeyError):  # The second is for a name whose back end is not chosen.
            return None
        return kind and kind.from_config(options)


CHOICE = Choice()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """From now on `wrapper` gets the calls, after the original function, which is also returned."""
    current = getattr(owner, name)
    original = getattr(current, "qlayers_replaces", current)

    @wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    wrapped.qlayers_replaces = original  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)
    # Other modules have imported it by name. In a server, FastDeploy's worker is `__main__`.
    for path, module in list(sys.modules.items()):
        if path.startswith(("fastdeploy.", "__main__")) and vars(module or object).get(name) is current:
            setattr(module, name, wrapped)
    return original


def wrap_if_there(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Earlier releases lack some of the functions, and so have no need of their wrappers."""
    with suppress(ImportError, AttributeError):
        wrap(import_module(f"fastdeploy.model_executor.{module}"), name, wrapper)
