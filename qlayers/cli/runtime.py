"""A framework as `doctor` and `bench` drive it: NumPy in and out, and weights always `[N, K]`."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

from qlayers._config.platforms import platform_name
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor

FRAMEWORKS = "torch", "paddle"
NO_FRAMEWORK = "neither torch nor paddle is installed"


def installed_frameworks() -> list[str]:
    return [name for name in FRAMEWORKS if find_spec(name)]


class Runtime:
    def __init__(self, name: str) -> None:
        self.lib = import_module(name)
        self.ql = import_module(f"qlayers.{name}")
        self.devices = import_module(f"{name}_impl.devices")
        self.framework: Framework = self.ql.Linear._framework

    def find_devices(self, wanted: str | None) -> list[Device]:
        """All of them, those of a platform ("gpu"), or one ("gpu:1")."""
        present: list[Device] = self.devices.present()
        if wanted is None:
            return present
        platform, _, number = wanted.partition(":")
        return [d for d in present if d.platform == platform_name(platform) and number in ("", str(d.number))]

    def tensor(self, array: np.ndarray, device: Device) -> Tensor:
        return to_tensor(self.framework, array, device)

    def weight(self, array: np.ndarray, device: Device) -> Tensor:
        return self.tensor(array.swapaxes(-1, -2) if self.framework.transposed else array, device)

    def array(self, tensor: Tensor) -> np.ndarray:
        return to_array(self.framework, tensor)

    def weight_array(self, tensor: Tensor) -> np.ndarray:
        return self.array(tensor).swapaxes(-1, -2) if self.framework.transposed else self.array(tensor)


def random(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)
