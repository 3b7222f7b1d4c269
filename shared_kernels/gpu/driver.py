"""The CUDA driver, through ctypes: a launch costs less this way than through cuda-bindings."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

from shared_kernels.formats import round_up

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_PER_BLOCK = 16, 75, 76, 97  # CUdevice_attribute
_DYNAMIC_SHARED_LIMIT = 8  # CUfunction_attribute


@cache
def library() -> Any:
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuInit(0):
        raise RuntimeError(f"the CUDA driver did not start (error {status})")
    return driver


def check(status: int, action: str) -> None:
    if status:
        message = c_char_p()
        library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error {status} in {action}: {(message.value or b'unknown').decode()}")


def call(name: str, *arguments: Any) -> None:
    check(getattr(library(), name)(*arguments), name)


def fetch(name: str, result_type: Any, *arguments: Any) -> Any:
    """Calls a function whose first parameter receives the result."""
    result = result_type()
    call(name, byref(result), *arguments)
    return result.value


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


class Device:
    """One GPU, in the primary context that every framework shares."""

    def __init__(self, index: int) -> None:
        handle = fetch("cuDeviceGet", c_int, index)
        self.context: int = fetch("cuDevicePrimaryCtxRetain", c_void_p, handle)
        major, minor, multiprocessors, shared_bytes = (
            fetch("cuDeviceGetAttribute", c_int, attribute, handle)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_PER_BLOCK)
        )
        self.chip = Chip(10 * major + minor, multiprocessors, shared_bytes)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2", c_void_p)

    def load(self, binary: bytes, name: str, shared_bytes: int) -> c_void_p:
        with self.current():
            module = c_void_p(fetch("cuModuleLoadData", c_void_p, binary))
            function = c_void_p(fetch("cuModuleGetFunction", c_void_p, module, name.encode()))
            if shared_bytes:
                call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_LIMIT, shared_bytes)
        return function


device = cache(Device)


@lru_cache(maxsize=4096)
def tensor_map(
    gpu: Device, pointer: int, item_bytes: int, rows: int, columns: int, stride: int, box_rows: int
) -> bytes:
    """Describes a matrix to TMA, in swizzled rows of 128 bytes. Cached, as addresses recur."""
    stride = stride if rows > 1 else round_up(columns, 16)  # TMA checks it even for a single row
    space = ctypes.create_string_buffer(128 + 64)
    aligned = round_up(ctypes.addressof(space), 64)
    unsigned_type, no_interleave, swizzle_128, promote_128, zero_fill = item_bytes // 2, 0, 3, 2, 0
    with gpu.current():
        call(
            "cuTensorMapEncodeTiled",
            c_void_p(aligned),
            unsigned_type,
            2,
            c_void_p(pointer),
            (c_uint64 * 2)(columns, rows),
            (c_uint64 * 1)(stride * item_bytes),
            (c_uint32 * 2)(128 // item_bytes, box_rows),
            (c_uint32 * 2)(1, 1),
            no_interleave,
            swizzle_128,
            promote_128,
            zero_fill,
        )
    return ctypes.string_at(aligned, 128)
