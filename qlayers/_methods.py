"""Which back end serves a device."""

from dataclasses import dataclass
from functools import cache

from qlayers._framework import Device
from shared_kernels.backend import Backend


@dataclass(frozen=True)
class Method:
    """How a layer is computed, and why."""

    name: str
    reason: str


UNQUANTIZED = Method("unquantized", "no config was given, so the framework's own matmul is used")


@cache
def method_on(device: Device) -> tuple[Method, Backend]:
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
