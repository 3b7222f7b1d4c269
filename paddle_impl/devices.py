"""The devices that Paddle sees, and how to wait for them."""

from collections.abc import Callable

import paddle

from paddle_impl.framework import PaddleFramework, _native
from qlayers._framework.protocol import Device


def present() -> list[Device]:
    names = ["cpu"]
    if paddle.is_compiled_with_cuda():  # ROCm builds say so too
        names += [f"gpu:{number}" for number in range(paddle.device.cuda.device_count())]
    if paddle.is_compiled_with_xpu():
        names += [f"xpu:{number}" for number in range(paddle.device.xpu.device_count())]
    names += paddle.device.get_available_custom_device() or []
    found = (PaddleFramework().device(paddle.to_tensor([0.0], place=name)) for name in names)
    return list(dict.fromkeys(found))


def synchronize(device: Device) -> None:
    if device.platform != "cpu":
        paddle.device.synchronize(_native(device))


def capture(work: Callable[[], None], device: Device) -> Callable[[], None] | None:
    """What replays `work` as a graph, on devices that have graphs."""
    if device.platform != "gpu":
        return None
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph(_native(device))
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    return graph.replay
