"""Which method serves a layer on a device."""

from dataclasses import dataclass
from functools import cache

from qlayers._config import QuantConfig
from qlayers._engine import Engine
from qlayers._framework import Device, Framework
from qlayers._kernel_engine import KernelEngine
from shared_kernels.backend import Backend, Matrix


@dataclass(frozen=True)
class Method:
    """How a layer is computed, and why."""

    name: str
    reason: str


UNQUANTIZED = Method("unquantized", "no config was given, so the framework's own matmul is used")


def make_engine(
    framework: Framework,
    device: Device,
    matrix: Matrix,
    config: QuantConfig | None,
    forced: str | None = None,
) -> Engine:
    """`config` is None for a matrix that belongs to no layer."""
    return KernelEngine(framework, device, matrix, *_method_on(device))


@cache
def _method_on(device: Device) -> tuple[Method, Backend]:
    # Imported late: Numba takes a while to load, and a process may need only one of the two.
    if device.platform == "cpu":
        from shared_kernels.cpu.backend import CpuBackend

        return Method("cpu", "the weight is on the CPU"), CpuBackend()
    if device.platform == "gpu":
        from shared_kernels.cuda.backend import CudaBackend

        backend = CudaBackend(device.number)
        capability = backend.device.chip.capability
        if capability < 80:
            raise ValueError(f"the cuda back end needs sm_80 or later, but {device} is sm_{capability}")
        many = "wgmma" if capability == 90 else "mma.sync too, which is slower than wgmma on sm_90,"
        return Method("cuda", f"sm_{capability}: mma.sync for few tokens, {many} for many"), backend
    raise ValueError(f"qlayers has no kernels for {device}; it runs on the CPU and on NVIDIA GPUs")
