"""Launches a compiled kernel on a given stream and device, with no host synchronization."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_void_p
from typing import Any

from shared_kernels.gpu import driver

_CLUSTER_SHAPE, _DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID
_Attribute = struct.Struct("I4x3I52x")
# A CUlaunchConfig has the grid and the stream, which change, around fields that do not.
_CONFIG, _FIXED_BEFORE, _FIXED_AFTER = "II20sP16s", struct.Struct("5I"), struct.Struct("PI4x")
_KEEPING_THE_GIL = ctypes.PYFUNCTYPE(ctypes.c_int)  # for a call that is quicker than releasing it


class _Frame(threading.local):
    """The memory that a launch is described in. Each thread has its own."""

    def __init__(self, size: int, offsets: Sequence[int]) -> None:
        memory = ctypes.create_string_buffer(size)
        context = c_void_p()
        parameters = (c_void_p * len(offsets))(*(addressof(memory) + offset for offset in offsets))
        # ctypes passes references as they are, and converts anything else on every call.
        self.parts = memory, byref(memory), byref(parameters), context, byref(context)


class Kernel:
    """`signature` has one `struct` format for each parameter; a C struct is several letters.

    With `overlap`, the kernel may start before the previous one ends, and must wait for it itself.
    Only an idle SM can trade L1 for shared memory, which the next kernel may need. So such a kernel makes do
    with the least L1, unless it moves `bulk` data, which that slows by a tenth.
    """

    def __init__(
        self,
        device: driver.Device,
        binary: bytes,
        name: str,
        signature: Sequence[str],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = False,
        bulk: bool = False,
    ) -> None:
        self._device, self._name, overlap = device, name, overlap and device.chip.capability >= 90
        self._function = c_void_p.from_param(
            device.load(binary, name, shared_bytes, overlap and not bulk).value
        )
        attributes = [_Attribute.pack(_CLUSTER_SHAPE, cluster, 1, 1)] if cluster > 1 else []
        if overlap:
            attributes.append(_Attribute.pack(_DEPENDENT_LAUNCH, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._before = _FIXED_BEFORE.pack(1, threads, 1, 1, shared_bytes)
        self._after = _FIXED_AFTER.pack(addressof(self._attributes), len(attributes))
        layout, offsets = _CONFIG, []
        for parameter in signature:
            offsets.append(struct.calcsize(layout))
            layout += parameter + "0q"  # the next one starts aligned
        self._describe = struct.Struct(layout).pack_into
        self._frame = _Frame(struct.calcsize(layout), offsets)
        self._launch = driver.library().cuLaunchKernelEx
        self._current_context = _KEEPING_THE_GIL(("cuCtxGetCurrent", driver.library()))

    def __call__(self, grid_x: int, grid_y: int, stream: int, *arguments: Any) -> None:
        memory, config, parameters, context, context_out = self._frame.parts
        self._describe(memory, 0, grid_x, grid_y, self._before, stream, self._after, *arguments)
        self._current_context(context_out)
        if context.value == self._device.context:
            status = self._launch(config, self._function, parameters, None)
        else:
            with self._device.current():
                status = self._launch(config, self._function, parameters, None)
        if status:
            driver.check(status, f"the launch of {self._name}")
