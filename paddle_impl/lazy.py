"""Parameters made under `paddle.LazyGuard`, and how they get memory."""

from paddle import Tensor, nn
from paddle.nn.initializer.lazy_init import lazy_init_helper

from paddle_impl.framework import PaddleFramework, lacks_memory
from qlayers._framework.protocol import Device


class PaddleLazy:
    lacks_memory = staticmethod(lacks_memory)

    def holds_back(self) -> bool:
        return bool(lazy_init_helper().state)

    def home(self, first: Device) -> Device:
        """Paddle puts every new parameter on the current device."""
        return PaddleFramework().default_device()

    def materialize(self, placeholder: Tensor, memory: Tensor) -> Tensor:
        memory._share_underline_tensor_to(placeholder)
        if hasattr(placeholder, "set_init_func"):  # so that a later initialize() keeps what was loaded
            placeholder.set_init_func(lambda *_: None)
        return placeholder

    def computed_buffers(self, module: nn.Layer, ancestors: list[nn.Layer]) -> dict[str, Tensor]:
        """`LazyGuard` holds back parameters alone."""
        return {}
