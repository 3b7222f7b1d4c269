"""Loads and launches kernels on AMD GPUs and Hygon DCUs, through the HIP runtime and ctypes."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

_NAMES = ("libgalaxyhip.so", "libamdhip64.so")
_ROOTS = {"DTK_HOME": "/opt/dtk", "ROCM_PATH": "/opt/rocm"}
_PROPERTIES_BYTES = 8192  # several times any hipDeviceProp_t
_DEVICE_NAME_BYTES = 256  # its first field


def _candidates() -> Iterator[str]:
    # A framework may bring its own copy, and its streams mean nothing to any other.
    with suppress(OSError):
        for mapping in Path("/proc/self/maps").read_text().splitlines():
            path = mapping.split(maxsplit=5)[-1]
            if os.path.basename(path).startswith(tuple(name.removesuffix(".so") for name in _NAMES)):
                yield path
    yield from _NAMES
    for variable, default in _ROOTS.items():
        yield from (os.path.join(os.environ.get(variable, default), "lib", name) for name in _NAMES)


@cache
def library() -> Any:
    for path in _candidates():
        try:
            runtime = ctypes.CDLL(path)
        except OSError:
            continue
        runtime.hipGetErrorString.restype = c_char_p
        return runtime
    raise RuntimeError(f"found no HIP runtime ({' or '.join(_NAMES)}); set {' or '.join(_ROOTS)}")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        message = library().hipGetErrorString(status) or b"unknown"
        raise RuntimeError(f"HIP error {status} in {name}: {message.decode()}")


@cache
def architecture(index: int) -> str:
    """Such as "gfx942", without the features that follow it."""
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    versioned = "hipGetDevicePropertiesR0600"
    call(versioned if hasattr(library(), versioned) else "hipGetDeviceProperties", properties, index)
    # The field has moved between releases and vendors, but no other looks like it.
    found = re.search(rb"gfx[0-9a-f]{3,}", properties.raw[_DEVICE_NAME_BYTES:])
    if not found:
        raise RuntimeError(f"the HIP runtime names no architecture for device {index}")
    return found[0].decode()


@contextmanager
def _current(index: int) -> Iterator[None]:
    previous = c_int()
    call("hipGetDevice", byref(previous))
    if previous.value == index:
        yield
        return
    call("hipSetDevice", index)
    try:
        yield
    finally:
        call("hipSetDevice", previous)


class Kernel:
    """The twin of `launcher.Kernel`. `signature` has one `struct` format for each parameter."""

    def __init__(
        self,
        index: int,
        binary: bytes,
        name: str,
        signature: Sequence[str],
        threads: int,
        shared_bytes: int = 0,
    ) -> None:
        self._index, self._threads, self._shared_bytes = index, threads, shared_bytes
        self._binary = binary  # The runtime may go on reading it.
        module, self._function = c_void_p(), c_void_p()
        with _current(index):
            call("hipModuleLoadData", byref(module), binary)
            call("hipModuleGetFunction", byref(self._function), module, name.encode())
        layout, self._offsets = "", []
        for parameter in signature:
            self._offsets.append(struct.calcsize(layout))
            layout += parameter + "0q"  # the next one starts aligned
        self._layout = struct.Struct(layout)

    def __call__(self, grid_x: int, grid_y: int, stream: int, *arguments: Any) -> None:
        memory = ctypes.create_string_buffer(self._layout.pack(*arguments))
        base = ctypes.addressof(memory)
        parameters = (c_void_p * len(self._offsets))(*(base + offset for offset in self._offsets))
        shape = grid_x, grid_y, 1, self._threads, 1, 1, self._shared_bytes
        with _current(self._index):
            call("hipModuleLaunchKernel", self._function, *shape, c_void_p(stream), parameters, None)
