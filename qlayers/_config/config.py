"""Configs: a scheme with its options settled, and the number formats that follow from it."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypedDict, Unpack, overload

from qlayers._config.schemes import (
    ACTIVATION_ALIASES,
    ACTIVATIONS,
    ALIASES,
    ELEMENTS,
    SCHEMES,
    STATIC_ACTIVATIONS,
    Scheme,
)
from shared_kernels.formats import E8M0, Format, ScaleRounding

_SCALE_RANGE = 2.0**-126, 2.0**127  # of a normal float32


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """A scheme with its options settled: how a weight, and the inputs that meet it, are quantized.

    Every weight means `(decode(code) - zero_point) * scale * outer_scale`. A config is immutable and
    hashable. Make one with `get_config`, which fills in the scheme's default for each option.

    Args:
        name: The scheme, such as `"wint4"` or `"block_wise_fp8"`.
        element: The type of a code. Only `mxfp6` has a choice: `"e3m2"` (the default) or `"e2m3"`.
        group_size: How many inputs share a scale, or -1 for all of them. `wint4` (default 128) and
            `wint8` (default -1) take 32, 64, 128 or -1; the other schemes have one size.
        symmetric: False gives `wint4` and `wint8` zero points. Default: True.
        scale_rounding: How a scale becomes a power of two: `"floor"`, `"up"` or `"even"`. Default:
            `"up"` for `mxfp8`, `"even"` for `mxfp6` and `mxfp4`, and otherwise None, for float scales.
        activations: How inputs are quantized, such as `"fp8_per_token"`, or None to leave them float.
            Default: the scheme's own.
        input_scale: A static scale for `"fp8_per_tensor"` or `"nvfp4"` inputs. Default: None, which
            measures it on every call.

    Example:
        >>> config = ql.get_config("wint4", group_size=64)
        >>> config.name, config.group_size, config.symmetric
        ('wint4', 64, True)
        >>> ql.get_config(config.to_dict()) == config
        True
    """

    name: str
    element: str
    group_size: int
    symmetric: bool
    scale_rounding: ScaleRounding | None
    activations: str | None
    input_scale: float | None

    def __post_init__(self) -> None:
        for option, choices in _choices(self.name).items():
            value = getattr(self, option)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise ValueError(
                    f"{self.name} takes {option} {' or '.join(map(repr, choices))}, not {reprlib.repr(value)}"
                )
        if (scale := self.input_scale) is not None:
            if self.activations not in STATIC_ACTIVATIONS:
                raise ValueError(
                    f"input_scale needs activations='fp8_per_tensor' or 'nvfp4', not {self.activations!r}"
                )
            if type(scale) is not float or not _SCALE_RANGE[0] <= scale <= _SCALE_RANGE[1]:
                raise ValueError(f"input_scale must be a positive, finite number, not {reprlib.repr(scale)}")

    @property
    def _scheme(self) -> Scheme:
        return SCHEMES[self.name]

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `get_config` takes back, in any process."""
        return asdict(self)


class ConfigOptions(TypedDict, total=False):
    name: str
    element: str
    group_size: int
    symmetric: bool
    scale_rounding: ScaleRounding | None
    activations: str | None
    input_scale: float | None


ConfigLike = QuantConfig | str | Mapping[str, Any]
_registered: dict[str, QuantConfig] = {}


@overload
def get_config(config: ConfigLike, /, **options: Unpack[ConfigOptions]) -> QuantConfig: ...
@overload
def get_config(config: None, /) -> None: ...
def get_config(config: ConfigLike | None, /, **options: Unpack[ConfigOptions]) -> QuantConfig | None:
    """Settles a scheme's options. Wherever a config is taken, so is its first argument.

    Args:
        config: A scheme's name, a dict with a "name", or a `QuantConfig`. None, which means
            unquantized, stays None.
        **options: Fields of `QuantConfig` to change: `group_size`, `symmetric`, `element`,
            `scale_rounding`, `activations` and `input_scale`. Default: the scheme's own.

    Example:
        >>> config = ql.get_config("wint4", group_size=64)
        >>> config.group_size, config.symmetric
        (64, True)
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

    settings: dict[str, Any] = {**config, **options}
    known = [field.name for field in fields(QuantConfig)]
    if unknown := [key for key in settings if key not in known]:
        raise ValueError(f"unknown option {reprlib.repr(unknown[0])}; the options are {', '.join(known)}")
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise ValueError(
            f'a config needs a "name", one of {", ".join(SCHEMES)}; got {reprlib.repr(dict(config))}'
        )
    base = _defaults(ALIASES.get(name.lower(), name.lower()))
    if isinstance(activations := settings.get("activations"), str):
        settings["activations"] = ACTIVATION_ALIASES.get(activations.lower(), activations.lower())
    if hasattr(scale := settings.get("input_scale"), "__float__") and not isinstance(scale, bool):
        with suppress(OverflowError):  # It is then refused as it is.
            settings["input_scale"] = float(settings["input_scale"])
    return replace(base, **settings)


def register_scheme(name: str, config: ConfigLike, /, **options: Unpack[ConfigOptions]) -> QuantConfig:
    """Makes `name` stand for `get_config(config, **options)` in this process, and returns that config.

    Args:
        name: One that means nothing else yet. Letter case is ignored.
        config: A scheme's name, a dict or a `QuantConfig`.
        **options: As for `get_config`.

    Example:
        >>> import qlayers
        >>> _ = qlayers.register_scheme("w4a8", "wint4", activations="fp8")
        >>> qlayers.get_config("w4a8").activations
        'fp8_per_token'
    """
    if not isinstance(name, str) or not name or config is None:
        raise TypeError(f"expected a name and a config, got {name!r} and {config!r}")
    key, settled = name.lower(), get_config(config, **options)
    if key in SCHEMES or key in ALIASES or _registered.setdefault(key, settled) != settled:
        raise ValueError(f"the name {name!r} is taken")
    return settled


def with_scale_of(config: QuantConfig | None, other: QuantConfig | None) -> QuantConfig | None:
    """With the other's static input scale if both have one, as its value alone needs no new weight."""
    if config and other and config.input_scale and other.input_scale:
        return get_config(config, input_scale=other.input_scale)
    return config


def weight_format(config: QuantConfig, float_dtype: str) -> Format:
    scheme = config._scheme
    format = Format(
        ELEMENTS[config.element],
        (scheme.block_rows, config.group_size),
        scheme.scale_dtype or float_dtype,
        zero_point=not config.symmetric,
        outer_scale=scheme.outer_scale,
    )
    return _rounded(format, config.scale_rounding)


def activation_format(config: QuantConfig) -> Format | None:
    if config.activations is None:
        return None
    format, element = ACTIVATIONS[config.activations], ELEMENTS[config.element]
    # Activations of the weight's own kind follow its element and its rounding.
    if config._scheme.is_mx and (format.scale_dtype, format.element.bits) == (E8M0, element.bits):
        return _rounded(replace(format, element=element), config.scale_rounding)
    is_default = config.activations == config._scheme.activations
    return _rounded(format, config.scale_rounding) if is_default else format


def _rounded(format: Format, rounding: ScaleRounding | None) -> Format:
    return replace(format, scale_dtype=E8M0, scale_rounding=rounding) if rounding else format


def _choices(name: str) -> dict[str, tuple[Any, ...]]:
    """What each option of a scheme may be. The first is the default."""
    if name not in SCHEMES:
        raise ValueError(
            f"unknown scheme {reprlib.repr(name)}; the schemes are {', '.join([*SCHEMES, *_registered])}"
        )
    scheme = SCHEMES[name]
    return {
        "element": scheme.elements,
        "group_size": scheme.group_sizes,
        "symmetric": (True, False) if scheme.is_affine else (True,),
        "scale_rounding": scheme.roundings,
        "activations": tuple(dict.fromkeys([scheme.activations, None, *ACTIVATIONS])),
    }


def _defaults(name: str) -> QuantConfig:
    if name in _registered:
        return _registered[name]
    return QuantConfig(
        name=name, input_scale=None, **{option: all[0] for option, all in _choices(name).items()}
    )
