"""Wraps FastDeploy's functions, as it has no hooks for quantization methods."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from paddle_impl.integrations.wrapping import wrap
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


def wrap_everywhere(module: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """As `wrap`, also where it was imported by name. In a server, FastDeploy's worker is `__main__`."""
    current, original = getattr(module, name), wrap(module, name, wrapper)
    for path, other in list(sys.modules.items()):
        if path.startswith(("fastdeploy.", "__main__")) and vars(other or object).get(name) is current:
            setattr(other, name, getattr(module, name))
    return original


def wrap_if_there(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Earlier releases lack some of the functions, and so have no need of their wrappers."""
    with suppress(ImportError, AttributeError):
        wrap_everywhere(import_module(f"fastdeploy.model_executor.{module}"), name, wrapper)
