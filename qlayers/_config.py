"""Schemes, and the configs that choose among their options."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, overload

from shared_kernels.formats import INT4, INT8, WHOLE, Element, Format


@dataclass(frozen=True)
class _Scheme:
    element: Element
    group_size: int


_SCHEMES = {"wint8": _Scheme(INT8, WHOLE), "wint4": _Scheme(INT4, 128)}
_GROUP_SIZES = (WHOLE, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """A scheme with its options settled. Make one with `get_config`."""

    name: str
    group_size: int
    symmetric: bool = True
    activations: str | None = None

    def __post_init__(self) -> None:
        _scheme(self.name)
        if type(self.group_size) is not int or self.group_size not in _GROUP_SIZES:
            raise ValueError(
                f"{self.name} takes a group_size of 32, 64, 128 or -1 (per channel), not {self.group_size!r}"
            )
        if not isinstance(self.symmetric, bool):
            raise ValueError(f"symmetric must be True or False, not {self.symmetric!r}")
        if self.activations is not None:
            raise ValueError(
                f"{self.name} is weight-only: activations must be None, not {self.activations!r}"
            )

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `get_config` takes back."""
        return asdict(self)


ConfigLike = QuantConfig | str | Mapping[str, Any]


@overload
def get_config(config: ConfigLike, /, **options: Any) -> QuantConfig: ...
@overload
def get_config(config: None, /) -> None: ...
def get_config(config: ConfigLike | None, /, **options: Any) -> QuantConfig | None:
    """The config for a scheme's name, a dict with a "name", or another config, with `options` changed.

    Options are `group_size`, `symmetric` and `activations`. None stays None, which means unquantized.
    """
    if config is None:
        if options:
            raise ValueError(f"an unquantized layer takes no options, but got {', '.join(options)}")
        return None
    if isinstance(config, QuantConfig):
        config = config.to_dict()
    elif isinstance(config, str):
        config = {"name": config}
    elif not isinstance(config, Mapping):
        raise TypeError(f"expected a scheme's name, a dict or a QuantConfig, got {type(config).__name__}")

    settings = {**config, **options}
    known = [field.name for field in fields(QuantConfig)]
    if unknown := [key for key in settings if key not in known]:
        raise ValueError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
    if not isinstance(settings.get("name"), str):
        raise ValueError(f'a config needs a "name", one of {", ".join(_SCHEMES)}; got {dict(config)!r}')
    settings["name"] = settings["name"].lower()
    settings.setdefault("group_size", _scheme(settings["name"]).group_size)
    return QuantConfig(**settings)


def weight_format(config: QuantConfig, scale_dtype: str) -> Format:
    element = _scheme(config.name).element
    return Format(element, (1, config.group_size), scale_dtype, zero_point=not config.symmetric)


def _scheme(name: str) -> _Scheme:
    if name not in _SCHEMES:
        raise ValueError(f"unknown scheme {name!r}; the schemes are {', '.join(_SCHEMES)}")
    return _SCHEMES[name]
