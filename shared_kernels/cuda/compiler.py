"""Compiles the sources in csrc/ with NVRTC. Needs no GPU and no toolkit."""

import os
import pickle
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_int
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from shared_kernels.formats import WHOLE, Format
from shared_kernels.gpu import driver
from shared_kernels.gpu.cache import cached
from shared_kernels.gpu.driver import Device

CUDA_TYPES = {
    "float32": "Float32",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "int8": "Int8",
    "int4": "Int4",
    "float8_e4m3fn": "E4M3",
    "float6_e3m2fn": "E3M2",
    "float6_e2m3fn": "E2M3",
    "float4_e2m1fn": "E2M1",
    "float8_e8m0fnu": "E8M0",
}


_WORKER = f"""
import pickle, sys
from {__name__} import _compile_here
sys.stdout.buffer.write(_compile_here(*pickle.load(sys.stdin.buffer)))
"""
_wanting_processes: list[None] = []  # one entry for each caller


@contextmanager
def in_processes() -> Iterator[None]:
    """NVRTC makes threads take turns. Inside this, each compiles in a process of its own."""
    _wanting_processes.append(None)
    try:
        yield
    finally:
        _wanting_processes.pop()


@dataclass(frozen=True)
class Program:
    """A source file of csrc/, the parameters that it declares as `QL_NAME`, and generated headers."""

    source: str
    constants: Mapping[str, object]
    headers: Mapping[str, str] = field(default_factory=dict)

    def given(self, **constants: object) -> "Program":
        return replace(self, constants={**self.constants, **constants})

    def binary_for(self, device: Device) -> bytes:
        return self.binary(device.capability, device.chip.capability)

    def binary(self, capability: int, pose: int | None = None) -> bytes:
        """For a card of this capability. The source takes the paths of `pose`, which it sees as `QL_ARCH`."""
        files = self.files()
        options = self.given(ARCH=pose or capability)._options(capability)
        key = repr((_nvrtc().nvrtcVersion()[1:], self.source, options, files))
        return cached(key, lambda: _compile(self.source, files, options))

    def files(self) -> dict[str, str]:
        """The source and all that it includes."""
        files, names = {}, [self.source]
        for name in names:
            files[name] = self.headers.get(name) or _source(name)
            names += [found for found in re.findall('#include "(.+?)"', files[name]) if found not in names]
        return files

    def _options(self, capability: int) -> list[str]:
        defines = (
            f"-DQL_{name}={int(v) if isinstance(v, bool) else v}" for name, v in self.constants.items()
        )
        # wgmma exists only in the "a" variant of sm_90.
        target = "sm_90a" if capability == 90 else f"sm_{capability}"
        return [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v", *defines]


def rejection(capability: int) -> str | None:
    """Why the NVRTC that is installed cannot make kernels for this GPU and its driver, if it cannot."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the type depends on the version of cuda-bindings
        return f"NVRTC did not load ({error}); install qlayers with its `cuda` or `cuda12` extra"
    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        return f"NVRTC {major}.{minor} is too old for sm_{capability}; install a newer one"
    # A driver loads binaries from any toolkit of its own major version, or of an earlier one.
    if major > (supported := driver.fetch("cuDriverGetVersion", c_int) // 1000):
        return (
            f"NVRTC {major}.{minor} is too new for a CUDA {supported} driver; "
            "update the driver, or install qlayers with its `cuda12` extra"
        )
    return None


def format_constants(format: Format) -> dict[str, object]:
    rows, columns = (0 if side == WHOLE else side for side in format.block)
    element = CUDA_TYPES[format.element.name]
    return {
        "Element": f"Wide<{element}>" if format.element.bits > 8 else element,
        "Scale": CUDA_TYPES[format.scale_dtype],
        "BLOCK_ROWS": rows,
        "BLOCK_COLUMNS": columns,
        "ZERO_POINT": format.zero_point,
        "OUTER_SCALE": format.outer_scale,
        "OUTER_BY_ROW": format.outer_by_row,
    }


@cache
def _source(name: str) -> str:
    return (Path(__file__).with_name("csrc") / name).read_text()


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise RuntimeError(
            f"the cuda back end needs cuda-bindings and NVRTC ({error}); "
            "install qlayers with its `cuda` extra, or `cuda12` for a CUDA 12 driver"
        ) from error
    return nvrtc


def _compile(source: str, files: dict[str, str], options: list[str]) -> bytes:
    if _wanting_processes and sys.executable and not getattr(sys, "frozen", False):
        # With no GPU in sight, NVRTC spends no time on starting the driver.
        settings = {
            "CUDA_VISIBLE_DEVICES": "",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command, request = [sys.executable, "-P", "-c", _WORKER], pickle.dumps((source, files, options))
        with suppress(
            OSError, subprocess.CalledProcessError
        ):  # If the source is at fault, it fails again below.
            done = subprocess.run(
                command, input=request, env=os.environ | settings, capture_output=True, check=True
            )
            if done.stdout.startswith(b"\x7fELF"):  # and not with something that a site's start-up printed
                return done.stdout
    return _compile_here(source, files, options)


def _compile_here(source: str, files: dict[str, str], options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    _, program = nvrtc.nvrtcCreateProgram(files[source].encode(), source.encode(), len(files), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = f"{source} with {' '.join(options)}:\n{log[:-1].decode()}"
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {report}")
        if "Performance Loss" in report:
            warnings.warn(f"NVRTC made a slow kernel of {report}", stacklevel=1)
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
