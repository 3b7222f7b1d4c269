"""Wraps a function of a library that has no hook for what it does."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """From now on `wrapper` gets the calls, after the original function, which is also returned."""
    current = getattr(owner, name)
    original = getattr(current, "qlayers_replaces", current)

    @wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    wrapped.qlayers_replaces = original  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)
    return original
