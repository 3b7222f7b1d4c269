"""The devices that PyTorch sees, and how to wait for them."""

from collections.abc import Callable

import torch

from qlayers._framework.protocol import Device
from torch_impl.framework import _device, _native


def present() -> list[Device]:
    if torch.cuda.is_available():
        kind, count = "cuda", torch.cuda.device_count()
    elif torch.accelerator.is_available():
        kind, count = str(torch.accelerator.current_accelerator()), torch.accelerator.device_count()
    else:
        return [Device("cpu")]
    return [Device("cpu"), *(_device(torch.device(kind, number)) for number in range(count))]


def synchronize(device: Device) -> None:
    if _native(device).type == "cuda":
        torch.cuda.synchronize(device.number)
    elif device.platform != "cpu":
        torch.accelerator.synchronize(device.number)


def capture(work: Callable[[], None], device: Device) -> Callable[[], None] | None:
    """What replays `work` as a graph, on devices that have graphs."""
    if device.platform not in ("gpu", "rocm", "dcu"):
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device.number), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        work()
    return graph.replay
