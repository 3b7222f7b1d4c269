"""Flags that several commands share."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from math import ceil

from qlayers import QuantConfig, get_config
from qlayers._config.schemes import SCHEMES

SCHEME_NAMES = ", ".join(SCHEMES)


def add_scheme_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("options of the scheme", "Each has the scheme's own default.")
    group.add_argument("--group-size", type=int, metavar="G", help="inputs per scale; -1 is per channel")
    group.add_argument("--asymmetric", action="store_true", help="give integer weights zero points")
    group.add_argument("--activations", metavar="FORMAT", help="how inputs are quantized, or none")
    group.add_argument("--element", metavar="TYPE", help="e3m2 or e2m3, for mxfp6")
    group.add_argument("--scale-rounding", metavar="RULE", help="floor, up or even, for power-of-two scales")
    group.add_argument("--input-scale", type=float, metavar="X", help="a static scale for the inputs")


def parse_scheme(text: str) -> dict[str, str]:
    """`wint4+fp8` is `wint4` with FP8 activations."""
    return dict(zip(("name", "activations"), text.split("+", 1), strict=False))


def config_from(scheme: str, arguments: Namespace) -> QuantConfig:
    names = "group_size", "activations", "element", "scale_rounding", "input_scale"
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    options = {name: None if str(value).lower() == "none" else value for name, value in given.items()}
    return get_config(parse_scheme(scheme) | options | ({"symmetric": False} if arguments.asymmetric else {}))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def override(text: str) -> tuple[str, QuantConfig]:
    if not (match := re.fullmatch(r"(.+?)=(\w+)((?:,\w+=[\w.+-]+)*)", text)):
        raise ArgumentTypeError(f"expected PATTERN=SCHEME, as in mlp=wint4,group_size=64, got {text!r}")
    pairs = (option.split("=") for option in match[3].split(",")[1:])
    try:
        return match[1], get_config({"name": match[2], **{key: _value(value) for key, value in pairs}})
    except ValueError as error:  # argparse would drop the message.
        raise ArgumentTypeError(error) from None


def _value(text: str) -> object:
    try:
        return json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(|[KMGT]i?)B?", text, re.IGNORECASE)) or not float(
        match[1]
    ):
        raise ArgumentTypeError(f"expected a size, as in 5GB or 500MiB, got {text!r}")
    base, power = 1024 if match[2][1:] else 1000, "KMGT".index(match[2][0].upper()) + 1 if match[2] else 0
    return ceil(float(match[1]) * base**power)
