"""The HIP launcher, and the Triton back end above it, against a mock runtime that records its calls."""

import ctypes
import shutil
import struct
import subprocess

import pytest

from qlayers._config.schemes import ACTIVATIONS
from shared_kernels.dlpack import View
from shared_kernels.gpu import hip
from shared_kernels.triton.backend import TritonBackend
from shared_kernels.triton.device import device
from shared_kernels.triton.floor import first_on_floor

MOCK = r"""
#include <string.h>
typedef unsigned u;
int current, load_device, launch_device, launch_status, count;
u shape[7];
void *stream, *function;
char image[4], name[64], words[32][8];

const char *hipGetErrorString(int status) { return "mock failure"; }
int hipGetDevice(int *index) { *index = current; return 0; }
int hipSetDevice(int index) { if (index > 1) return 101; current = index; return 0; }
int PROPERTIES(char *properties, int index) {
  if (index > 1) return 101;
  strcpy(properties, "a card named gfx000");
  strcpy(properties + NAME_AT, index ? "gfx942:sramecc+:xnack-" : "gfx90a");
  return 0;
}
int hipModuleLoadData(void **module, const char *binary) {
  memcpy(image, binary, 4); load_device = current; *module = (void *)0x100000001; return 0;
}
int hipModuleGetFunction(void **found, void *module, const char *wanted) {
  strcpy(name, wanted); *found = (char *)module + 1; return 0;
}
int hipModuleLaunchKernel(void *f, u x, u y, u z, u tx, u ty, u tz, u shared, void *s,
                          void **all, void **extra) {
  memcpy(shape, (u[]){x, y, z, tx, ty, tz, shared}, sizeof shape);
  function = f; stream = s; launch_device = current;
  for (int i = 0; i < count; i++) memcpy(words[i], all[i], 8);
  return extra ? 1 : launch_status;
}
"""
RUNTIMES = {
    "libamdhip64.so": ["-DPROPERTIES=hipGetDevicePropertiesR0600", "-DNAME_AT=1160"],
    "libgalaxyhip.so": ["-DPROPERTIES=hipGetDeviceProperties", "-DNAME_AT=396"],
}
STREAM = 0x7F00_0000_0010


def forget_the_runtime():
    for cached in (hip.library, hip.architecture, device):
        cached.cache_clear()


@pytest.fixture(params=RUNTIMES)
def runtime(request, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("the mock runtime needs a C compiler")
    path = str(tmp_path / request.param)
    command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *RUNTIMES[request.param], "-o", path, "-xc", "-"]
    subprocess.run(command, input=MOCK.encode(), check=True)
    mock = ctypes.CDLL(path)
    assert path in hip._candidates()  # as a framework's own copy would be
    monkeypatch.setattr(hip, "_candidates", lambda: [str(tmp_path / "absent.so"), path])
    forget_the_runtime()
    yield mock
    forget_the_runtime()


def integer(runtime, name):
    return ctypes.c_int.in_dll(runtime, name)


def read(runtime, name, layout):
    return struct.unpack(layout, (ctypes.c_char * struct.calcsize(layout)).in_dll(runtime, name))


def test_architecture(runtime):
    assert [hip.architecture(index) for index in (0, 1)] == ["gfx90a", "gfx942"]
    with pytest.raises(RuntimeError, match=r"HIP error 101 in hipGetDeviceProperties.*mock failure"):
        hip.architecture(2)


def test_the_floor_follows_the_card(runtime):
    cards = [device("rocm", index).flops_per_byte for index in (0, 1)]
    assert [first_on_floor(None, True, card) for card in cards] == [129, 257]
    assert first_on_floor(ACTIVATIONS["fp8_per_group"], True, cards[1]) == 129
    assert first_on_floor(None, False, cards[1]) == 17


@pytest.mark.parametrize("index", [0, 1])
def test_launches_on_its_own_device_and_keeps_the_current_one(runtime, index):
    integer(runtime, "count").value = 4
    hip.Kernel(index, b"a\0bc", "gemm", ["i", "P", "f", "q"], 256, 4096)(
        7, 3, STREAM, -5, 2**40, 0.5, -(2**35)
    )
    assert read(runtime, "image", "4s") + read(runtime, "name", "5s") == (b"a\0bc", b"gemm\0")
    assert read(runtime, "shape", "7I") == (7, 3, 1, 256, 1, 1, 4096)
    assert read(runtime, "stream", "P") + read(runtime, "function", "P") == (STREAM, 0x100000002)
    assert read(runtime, "words", "iPfq") == (-5, 2**40, 0.5, -(2**35))
    devices = [integer(runtime, name).value for name in ("load_device", "launch_device", "current")]
    assert devices == [index, index, 0]


def test_a_failed_launch_raises_and_keeps_the_current_device(runtime):
    integer(runtime, "launch_status").value = 9
    with pytest.raises(RuntimeError, match="HIP error 9 in hipModuleLaunchKernel"):
        hip.Kernel(1, b"code", "gemm", ["i"], 64)(1, 1, 0, 0)
    assert integer(runtime, "current").value == 0


def test_a_missing_runtime_says_what_to_set(monkeypatch):
    monkeypatch.setattr(hip, "_candidates", list)
    forget_the_runtime()
    with pytest.raises(RuntimeError, match="ROCM_PATH"):
        hip.library()


def test_the_back_end_launches_a_real_binary(runtime):
    pytest.importorskip("triton")
    integer(runtime, "count").value = 12
    source, out = (
        View(4096, (10, 1), "float16", (50, 30), (1, 50)),
        View(8192, (10, 1), "float16", (50, 30), (32, 1)),
    )
    TritonBackend("rocm", 1).copy(source, out, STREAM)
    assert read(runtime, "image", "4s") + read(runtime, "name", "5s") == (b"\x7fELF", b"copy\0")
    assert read(runtime, "shape", "6I") == (2, 1, 1, 256, 1, 1)
    assert read(runtime, "words", "12q") == (4096, 30, 50, 50, 1, 8192, 32, 1, 30, 1500, 0, 0)
