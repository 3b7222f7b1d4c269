"""Platforms, and the table of the methods that serve them."""

import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from qlayers._config.schemes import ALIASES, SCHEMES

LAYERS = ("linear", "mot", "moe")

# Every method, and the platforms that it can run on. None is all of them.
METHODS: dict[str, tuple[str, ...] | None] = {
    "cpu": ("cpu",),
    "cuda": ("gpu",),
    "triton": ("gpu", "rocm", "dcu"),
    "native": None,
    "framework": None,
}

# Platform, scheme and layer kind, to methods in order of preference. None matches anything.
_TABLE: dict[tuple[str | None, str | None, str | None], tuple[str, ...]] = {
    ("cpu", None, None): ("cpu",),
    ("gpu", None, None): ("cuda", "triton", "native", "framework"),
    ("rocm", None, None): ("triton", "native", "framework"),
    ("dcu", None, None): ("triton", "native", "framework"),
    (None, None, None): ("native", "framework"),  # xpu, gcu, maca, npu and whatever else
}

_PLATFORM_ALIASES = {"cuda": "gpu", "metax_gpu": "maca"}
_WITHOUT_COMPUTE = {
    "meta": "has no values, as under LazyGuard; load it, initialize it or put it on a real device first",
    "pinned": "is in pinned memory, where nothing computes; put it on a real device first",
}
# AMD's Vega 20 is a gfx906 too. Both platforms have the same methods, so only its label is off.
_HYGON = ("gfx906", "gfx926", "gfx928", "gfx92a", "gfx936", "gfx938", "gfx946")
_ARCHITECTURES = {
    "gpu": (r"sm_\d{2,3}", "sm_90"),
    "rocm": (r"gfx\w+", "gfx942"),
    "dcu": (r"gfx\w+", "gfx936"),
}


class Target(NamedTuple):
    """What the choice of a method rests on."""

    platform: str
    architecture: str | None = None  # "sm_90", "gfx942"
    present: bool = False  # a device of this machine, not one that was only named
    fault: str | None = None  # why its driver did not answer

    @property
    def capability(self) -> int:
        assert self.architecture
        return int(self.architecture.removeprefix("sm_"))


def register_method(
    platform: str, methods: str | Sequence[str], *, scheme: str | None = None, layer: str | None = None
) -> None:
    """Sets the methods to try on a platform, for layers that are made from now on.

    The narrowest row that matches a layer wins, scheme before layer kind.

    Args:
        platform: Such as "gpu", "rocm" or "xpu".
        methods: One or more of "cpu", "cuda", "triton", "native" and "framework", in order of preference.
        scheme: Narrows the row to a built-in scheme. Default: all.
        layer: Narrows the row to "linear", "mot" or "moe". Default: all.

    Example:
        >>> import qlayers
        >>> qlayers.register_method("gpu", "framework", scheme="nvfp4")
        >>> qlayers.select_method("nvfp4", "gpu").name
        'framework'
    """
    platform = platform_name(platform)
    methods = (methods,) if isinstance(methods, str) else tuple(methods)
    if not methods:
        raise ValueError(f"expected at least one of {', '.join(METHODS)}, got none")
    for method in methods:
        check_method(method, "a method")
        if obstacle := wrong_platform(method, platform):
            raise ValueError(f"{method} cannot serve: {obstacle}")
    if scheme is not None:
        scheme = ALIASES.get(str(scheme).lower(), str(scheme).lower())
        if scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, got {scheme!r}")
    if layer is not None:
        check_layer(layer)
    _TABLE[platform, scheme, layer] = methods


def preferred_methods(platform: str, scheme: str | None, layer: str) -> tuple[str, ...]:
    for row in product([platform], [scheme, None], [layer, None]):
        if methods := _TABLE.get(row):
            return methods
    return _TABLE[None, None, None]


def wrong_platform(method: str, platform: str) -> str | None:
    platforms = METHODS[method]
    if platforms is None or platform in platforms:
        return None
    return f"it runs on {' or '.join(platforms)}, not on {platform}"


def check_method(method: str, name: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"{name} must be one of {', '.join(METHODS)}, got {method!r}")


def check_layer(layer: str) -> None:
    if layer not in LAYERS:
        raise ValueError(f"layer must be one of {', '.join(LAYERS)}, got {layer!r}")


def platform_name(platform: str) -> str:
    if not isinstance(platform, str) or not platform.isidentifier():
        raise ValueError(f"platform must be a name such as 'cpu', 'gpu' or 'xpu', got {platform!r}")
    platform = _PLATFORM_ALIASES.get(platform.lower(), platform.lower())
    if platform in _WITHOUT_COMPUTE:
        raise ValueError(f"a {platform} tensor {_WITHOUT_COMPUTE[platform]}")
    return platform


def hip_platform(architecture: str) -> str:
    """AMD's and Hygon's devices share a runtime, and differ in their gfx names."""
    return "dcu" if architecture.partition(":")[0] in _HYGON else "rocm"


def named_target(platform: str, architecture: str | int | None) -> Target:
    platform = platform_name(platform)
    if architecture is None:
        return Target(platform, "sm_90" if platform == "gpu" else None)
    if platform not in _ARCHITECTURES:
        raise ValueError(f"only {', '.join(_ARCHITECTURES)} take an architecture, not {platform}")
    pattern, example = _ARCHITECTURES[platform]
    name = f"sm_{architecture}" if isinstance(architecture, int) else str(architecture).partition(":")[0]
    if not re.fullmatch(pattern, name):
        raise ValueError(f"an architecture of {platform} looks like {example!r}, got {architecture!r}")
    return Target(platform, name)
