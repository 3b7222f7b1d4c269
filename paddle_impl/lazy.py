"""Parameters made under `paddle.LazyGuard`, and how they get memory."""

from paddle import Tensor, nn


class PaddleLazy:
    def lacks_memory(self, tensor: Tensor) -> bool:
        return not tensor._is_initialized() and 0 not in tensor.shape

    def materialize(self, placeholder: Tensor, memory: Tensor) -> Tensor:
        memory._share_underline_tensor_to(placeholder)
        if hasattr(placeholder, "set_init_func"):  # so that a later initialize() keeps what was loaded
            placeholder.set_init_func(lambda *_: None)
        return placeholder

    def computed_buffers(self, module: nn.Layer, ancestors: list[nn.Layer]) -> dict[str, Tensor]:
        """`LazyGuard` holds back parameters alone."""
        return {}
