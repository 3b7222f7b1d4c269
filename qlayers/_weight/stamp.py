"""The `weight_format` entry of a state dict: the layout's version and the number format, as text.

Shapes and dtypes alone cannot tell some formats apart, such as the two of six bits, or FP8 and
INT8 once Paddle has saved them. Nor can they tell one rank's share from another's, so after a
semicolon the text may say which share it is.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor
from shared_kernels.formats import Format

STAMP = "weight_format"
_VERSION, _BYTES = 1, 96


class Stamp(NamedTuple):
    format: str
    share: str = ""  # such as "rank 1/2", or nothing for a linear layer that is whole

    def fitted(self) -> "Stamp":
        """A share whose name is too long goes by its checksum."""
        fits = len("; ".join(self)) <= _BYTES
        return self if fits else self._replace(share=f"#{zlib.crc32(self.share.encode()):08x}")


def stamp_text(format: Format, names: Iterable[str], offset: int = 0) -> str:
    """`offset` is how far into its first block a shard begins."""
    block = "{}x{}".format(*format.block) + (f"+{offset}" if offset else "")
    return " ".join([f"v{_VERSION}", format.element.name, block, *sorted(set(names) - {"weight"})])


def stamp_tensor(framework: Framework, stamp: Stamp) -> Tensor:
    tensor = framework.empty((_BYTES,), "uint8", Device("cpu"))
    framework.view(tensor).numpy()[:] = list("; ".join(filter(None, stamp)).encode().ljust(_BYTES))
    return tensor


def read_stamp(framework: Framework, tensor: Tensor, prefix: str) -> Stamp:
    check_tensor(framework, tensor, prefix + STAMP, ["uint8"])
    check_shape(tensor, prefix + STAMP, [_BYTES])
    return Stamp(*bytes(tensor.tolist()).decode(errors="replace").strip().split("; ", 1))


def check_stamp(found: Stamp, expected: Stamp, prefix: str) -> None:
    """A share can be loaded as a whole layer of its size, and a slice that was cut by hand as a share."""
    if found.format != expected.format:
        raise ValueError(f"{prefix}{STAMP} says {found.format!r}, but this layer holds {expected.format!r}")
    if found.share and expected.share and found.share != expected.share:
        raise ValueError(
            f"{prefix}{STAMP} says that it holds {found.share}, but this layer holds {expected.share}. "
            "A state dict loads only into the same share; load_checkpoint loads into any"
        )
