"""AMP, as a layer sees it."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor, nn
from paddle.base import core

from paddle_impl.graphs.calls import is_eager
from paddle_impl.inference import forked_random, inference
from paddle_impl.memory.places import on_device_of
from qlayers._weight.weight import QuantizedWeight

_OFF = core.AmpLevel.O0
_state = core._get_amp_attrs  # type: ignore[attr-defined]


class PaddleModes:
    may_defer = staticmethod(is_eager)
    inference = staticmethod(inference)
    forked_random = staticmethod(forked_random)

    def any(self) -> bool:
        return _state()._amp_dtype != "float32"  # Levels are slow to compare.

    def tracing(self) -> bool:
        """`to_static` records whole layers."""
        return False

    def version(self, tensor: Tensor) -> int | None:
        """Loading a parameter does not count."""
        return None if tensor.persistable else tensor.inplace_version

    def mark(self, tensor: Tensor) -> object:
        return tensor.inplace_version

    watch = mark

    def unwatch(self, tensor: Tensor) -> None:
        pass

    def versioned(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    def untraced(self, call: Callable[[], None]) -> None:
        call()

    def is_compiled_alone(self, layer: nn.Layer) -> bool:
        """`to_static` replaces its forward, which shows anyway."""
        return False

    def compiled_callers(self) -> int:
        """A graph breaks at each layer, or refuses what is no tensor."""
        return 0

    def surely_at_most(self, count: int, limit: int) -> bool:
        return 0 <= count <= limit

    def autocast_dtype(self, x: Tensor) -> str | None:
        if _state()._amp_level == _OFF:
            return None
        _, kept_wide = core._get_amp_op_list()  # type: ignore[attr-defined]
        return "float32" if "matmul_v2" in kept_wide else _state()._amp_dtype

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        with on_device_of(tensor):
            return tensor.astype(dtype)  # type: ignore[arg-type]

    def traceable(self, weight: QuantizedWeight) -> Any:
        return weight
