"""The CUDA driver, through ctypes: a launch costs less this way than through cuda-bindings."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

from shared_kernels.formats import round_up

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_PER_BLOCK = 16, 75, 76, 97  # CUdevice_attribute
_KILOHERTZ, _MEMORY_KILOHERTZ, _BUS_BITS = 13, 36, 37
_DYNAMIC_SHARED_LIMIT, _SHARED_CARVEOUT = 8, 9  # CUfunction_attribute

ARCH_VARIABLE = "QLAYERS_CUDA_ARCH"
_LEAST_SHARED_BYTES = 101376  # of any card from sm_80 on
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
# 16-bit FLOPs with FP32 sums for an SM and cycle: with the card's best instruction, and with mma.sync.
_FLOPS = {80: (2048, 2048), 90: (4096, 2560), 100: (8192, 2048), 103: (8192, 2048)}
_WORKSTATION_FLOPS, _GEFORCE_FLOPS = (1024, 1024), (512, 512)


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
    """What kernels are chosen for. The rates are for one cycle of the SMs' clock, by default an H200's."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    flops: int = _FLOPS[90][0]
    mma_flops: int = _FLOPS[90][1]
    memory_bytes: int = 2424
    posed_from_bytes: int = 0  # The card's own `shared_bytes`, if it poses as a smaller one.

    def shared_bytes_each(self, blocks: int) -> int:
        """The most that each of so many blocks on one SM can have."""
        whole = (self.posed_from_bytes or self.shared_bytes) + _RESERVED_SHARED_BYTES
        return min(whole // blocks - _RESERVED_SHARED_BYTES, self.shared_bytes)

    @property
    def flops_per_byte(self) -> float:
        return self.multiprocessors * self.flops / self.memory_bytes


class Device:
    """One GPU, in the primary context that every framework shares. It can pose as an older one."""

    def __init__(self, index: int, pose: str | None = None) -> None:
        handle = fetch("cuDeviceGet", c_int, index)
        self.context: int = fetch("cuDevicePrimaryCtxRetain", c_void_p, handle)
        attributes = (
            _MAJOR,
            _MINOR,
            _MULTIPROCESSORS,
            _SHARED_PER_BLOCK,
            _KILOHERTZ,
            _MEMORY_KILOHERTZ,
            _BUS_BITS,
        )
        major, minor, multiprocessors, shared_bytes, clock, memory_clock, bus_bits = (
            fetch("cuDeviceGetAttribute", c_int, attribute, handle) for attribute in attributes
        )
        self.capability = 10 * major + minor  # The card's own, which code is compiled for.
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), handle)
        flops = _FLOPS.get(
            self.capability, _GEFORCE_FLOPS if b"GeForce" in name.value else _WORKSTATION_FLOPS
        )
        # Memory moves data on both edges of its clock. Integrated GPUs may report none.
        memory_bytes = 2 * memory_clock * bus_bits // 8 // max(clock, 1) or multiprocessors * 4
        self.chip = posing(Chip(self.capability, multiprocessors, shared_bytes, *flops, memory_bytes), pose)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2", c_void_p)

    def load(self, binary: bytes, name: str, shared_bytes: int, spares_l1: bool) -> c_void_p:
        with self.current():
            module = c_void_p(fetch("cuModuleLoadData", c_void_p, binary))
            function = c_void_p(fetch("cuModuleGetFunction", c_void_p, module, name.encode()))
            if shared_bytes:
                call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_LIMIT, shared_bytes)
            if spares_l1:
                call("cuFuncSetAttribute", function, _SHARED_CARVEOUT, 100)
        return function


def posing(chip: Chip, pose: str | None) -> Chip:
    """The chip with only the instructions of an older family, and the shared memory of its smallest card."""
    if not pose or pose == str(chip.capability):
        return chip
    older = [str(capability) for capability in (80, 86, 89) if capability < chip.capability]
    if pose not in older:
        choices = ", ".join([*older, str(chip.capability)])
        raise ValueError(f"{ARCH_VARIABLE} must be one of {choices} on this GPU, got {pose!r}")
    return chip._replace(
        capability=int(pose),
        shared_bytes=min(chip.shared_bytes, _LEAST_SHARED_BYTES),
        posed_from_bytes=chip.shared_bytes,
    )


def device(index: int) -> Device:
    return _device(index, os.environ.get(ARCH_VARIABLE))


_device = cache(Device)


class Axis(NamedTuple):
    length: int
    stride: int  # in items
    box: int  # how much of it one copy takes


@lru_cache(maxsize=4096)
def matrix_map(
    gpu: Device, pointer: int, item_bytes: int, rows: int, columns: int, stride: int, box_rows: int
) -> bytes:
    stride = stride if rows > 1 else round_up(columns, 16)  # TMA checks it even for a single row
    return tensor_map(gpu, pointer, item_bytes, columns, Axis(rows, stride, box_rows))


@lru_cache(maxsize=4096)
def tensor_map(gpu: Device, pointer: int, item_bytes: int, columns: int, *axes: Axis) -> bytes:
    """Describes dense rows to TMA, to copy in swizzled lines of 128 bytes. Cached, as addresses recur."""
    rank, (lengths, strides, box) = 1 + len(axes), zip(*axes, strict=True)
    space = ctypes.create_string_buffer(128 + 64)
    aligned = round_up(ctypes.addressof(space), 64)
    unsigned_type, no_interleave, swizzle_128, promote_128, zero_fill = item_bytes // 2, 0, 3, 2, 0
    with gpu.current():
        call(
            "cuTensorMapEncodeTiled",
            c_void_p(aligned),
            unsigned_type,
            rank,
            c_void_p(pointer),
            (c_uint64 * rank)(columns, *lengths),
            (c_uint64 * rank)(*(stride * item_bytes for stride in strides)),
            (c_uint32 * rank)(128 // item_bytes, *box),
            (c_uint32 * rank)(*[1] * rank),
            no_interleave,
            swizzle_128,
            promote_128,
            zero_fill,
        )
    return ctypes.string_at(aligned, 128)
