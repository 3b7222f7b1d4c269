"""The memory and time that `load_checkpoint` takes on the CPU, on Linux with glibc."""

import argparse
import ctypes
import gc
import importlib
import json
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from safetensors.numpy import save_file

CASES = (
    "gptq",
    "awq",
    "fp8",
    "gptq into parallel layers",
    "gptq into parallel layers with no config",
    "floats quantized as they arrive",
)


def without_memory(lib):
    return lib.device("meta") if lib.__name__ == "torch" else lib.LazyGuard()


def prepare(name, case, folder, layers, side):
    """Writes square layers and an embedding four times as large, and returns what loads them."""
    lib, ql = importlib.import_module(name), importlib.import_module(f"qlayers.{name}")
    octets = np.random.default_rng(0).integers(0, 100, (side, side), np.uint8)
    if case.startswith(("gptq", "awq")):
        options, words = {"quant_method": "gptq", "bits": 4, "group_size": 128}, octets.view(np.int32)
        layer = {
            "qweight": words[: side // 2].reshape(-1, side),
            "qzeros": words[: side // 128, : side // 8].copy(),
            "scales": np.ones((side // 128, side), np.float16),
        }
        if case == "awq":
            options["quant_method"], layer["qweight"] = case, layer["qweight"].reshape(side, -1)
    elif case == "fp8":
        options = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        layer = {"weight": octets.view("float8_e4m3fn"), "weight_scale_inv": np.ones([side // 128] * 2, "f4")}
    else:
        options, layer = None, {"weight": octets.astype(np.float16)}
    tensors = {f"{index}.{key}": tensor for index in range(1, layers + 1) for key, tensor in layer.items()}
    save_file(
        {"0.weight": np.ones((4 * side, side), np.float16), **tensors}, Path(folder, "model.safetensors")
    )
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": options}))

    def linear():
        if case in ("gptq", "awq", "fp8"):
            return lib.nn.Linear(side, side, **{"bias" if name == "torch" else "bias_attr": False})
        return ql.RowParallelLinear(side, side, quant_config=None if case.endswith("no config") else "wint4")

    def load():
        lib.set_default_dtype(lib.float16)
        with without_memory(lib):
            model = lib.nn.Sequential(lib.nn.Embedding(4 * side, side), *(linear() for _ in range(layers)))
        return ql.load_checkpoint(model, folder)

    return load


def return_freed_memory():
    """From now on resident memory is what is held. glibc would keep freed blocks of up to 32 MiB."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 128 << 10)


def peak(name, case, folder, layers=6, side=2048):
    """How far resident memory rose above the loaded model, in float16 layers."""
    prepare(name, case, folder, 1, 256)()  # imports and compiles
    load = prepare(name, case, folder, layers, side)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide some of the rise
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = _status("VmRSS"), load()
    held = sum(int(np.prod(p.shape)) * p.element_size() for p in model.parameters())
    return (_status("VmHWM") - before - held) / (2 * side * side)


def seconds(name, case, folder, layers):
    """CPU time for so many small layers and for ten times as many, building the model included.

    The two take turns, and the smaller runs ten times a turn, so a busy machine slows both alike.
    """
    loads = {count: prepare(name, case, mkdtemp(dir=folder), count, 256) for count in (layers, 10 * layers)}
    times = {count: [] for count in loads}
    for count in [*loads] * 3:
        gc.collect()
        start = time.process_time()
        for _ in range(repeats := 10 * layers // count):
            loads[count]()
        times[count].append((time.process_time() - start) / repeats)
    return [min(each) for each in times.values()]


def _status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "paddle"])
    parser.add_argument("measure", choices=["held", "resident", "time"])
    parser.add_argument("--layers", type=int, default=100, help="the smaller count, for time")
    options = parser.parse_args()
    if options.measure == "held":
        return_freed_memory()
    with TemporaryDirectory() as folder:
        for case in CASES:
            if options.measure == "time":
                few, many = seconds(options.framework, case, folder, options.layers)
                print(f"{case}: {few:.3f} s, and {many / few:.1f} times that for ten times the layers")
            else:
                print(f"{case}: {peak(options.framework, case, folder):.1f} float16 layers above the model")


if __name__ == "__main__":
    main()
