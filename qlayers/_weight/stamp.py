"""The `weight_format` entry of a state dict: the layout's version and the number format, as text.

Shapes and dtypes alone cannot tell some formats apart, such as the two of six bits, or FP8 and
INT8 once Paddle has saved them.
"""

from collections.abc import Iterable

from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor
from shared_kernels.formats import Format

STAMP = "weight_format"
_VERSION, _BYTES = 1, 96


def stamp_text(format: Format, names: Iterable[str], offset: int = 0) -> str:
    """`offset` is how far into its first block a shard begins."""
    block = "{}x{}".format(*format.block) + (f"+{offset}" if offset else "")
    return " ".join([f"v{_VERSION}", format.element.name, block, *sorted(set(names) - {"weight"})])


def stamp_tensor(framework: Framework, text: str) -> Tensor:
    tensor = framework.empty((_BYTES,), "uint8", Device("cpu"))
    framework.view(tensor).numpy()[:] = list(text.encode().ljust(_BYTES))
    return tensor


def check_stamp(framework: Framework, tensor: Tensor, expected: str, prefix: str) -> None:
    check_tensor(framework, tensor, prefix + STAMP, ["uint8"])
    check_shape(tensor, prefix + STAMP, [_BYTES])
    found = bytes(tensor.tolist()).decode(errors="replace").strip()
    if found != expected:
        raise ValueError(f"{prefix}{STAMP} says {found!r}, but this layer holds {expected!r}")
