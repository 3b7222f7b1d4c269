"""Random experts, both as an engine holds them and in float64."""

from dataclasses import replace

import numpy as np
import pytest

from qlayers._config.config import activation_format, weight_format
from qlayers._engines.engine import ExpertWeights
from qlayers._engines.selection import make_engine
from shared_kernels.backend import Matrix
from shared_kernels.formats import WIDE_ELEMENTS, unquantized_format
from tests import reference
from tests.checks import CONFIGS, cpu_quantize
from tests.conftest import CPU_KITS, GPU_KITS
from tests.kits import random
from tests.ops.reference import Expert, Numerics

# A config, or the dtype of unquantized weights; and the dtype of x.
KINDS = [
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("float32", "float32"),
    ("float32", "bfloat16"),
    ("bfloat16", "float16"),
    ("bfloat16", "float32"),
    ("wint4-g128", "bfloat16"),
    ("wint4-g32-zeros", "float16"),
    ("wint8-g-1", "float32"),
    ("wfp8afp8", "bfloat16"),
    ("tensor_wise_fp8", "float16"),
    ("static", "bfloat16"),
    ("block_wise_fp8", "bfloat16"),
    ("w8a8", "float16"),
    ("w4afp8", "bfloat16"),
    ("mxfp8", "bfloat16"),
    ("mxfp6", "float16"),
    ("mxfp4", "bfloat16"),
    ("nvfp4-a4", "float32"),
    ("nvfp4-static", "bfloat16"),
]


def on_kits(*names):
    return pytest.mark.parametrize(
        "kit", [kit for kit in CPU_KITS + GPU_KITS if kit.id in names], indirect=True
    )


# For cases that are about an engine or a dispatcher, and not about a framework.
each_engine = on_kits(
    "torch", "paddle-framework", "torch-gpu-cuda", "torch-gpu-triton", "torch-gpu-framework"
)
each_dispatcher = on_kits("torch", "paddle", "torch-gpu-cuda", "torch-gpu-triton", "torch-gpu-framework")


def engine_for(kit, kind, dtype, n, k, layer, gated=False, **changes):
    config = CONFIGS.get(kind)
    format = weight_format(config, dtype) if config else unquantized_format(kind)
    matrix = Matrix(replace(format, **changes), n, k, config and activation_format(config), gated)
    device = kit.framework.device(kit.tensor(np.zeros(1, np.float32)))
    engine = make_engine(kit.framework, device, matrix, config, layer=layer)
    assert engine.method.name == kit.method
    return engine


def numerics(engine, dtype):
    format, activations = engine.matrix.format, engine.matrix.activations
    on_gpu, name = engine.device.platform != "cpu", format.element.name
    rounded = on_gpu and (name != dtype if name in WIDE_ELEMENTS else format.block[1] != -1)
    fp8 = activations and activations.element.name == "float8_e4m3fn" and activations.block[1] != 32
    plain_fp8 = name == "float8_e4m3fn" and format.block[1] == -1
    fp8_cores = engine.method.name == "cuda" or (engine.method.name == "triton" and plain_fp8)
    return Numerics(dtype, activations, rounded, bool(fp8) and fp8_cores)


def random_matrix(kit, rng, engine):
    """Plain tensors and their float64 values. Rows differ in size, and so do matrices."""
    format, n, k = engine.matrix[:3]
    values = random(rng, (n, k), scale=rng.uniform(0.5, 2) / k**0.5) * np.float32(rng.uniform(0.5, 2, (n, 1)))
    if format.element.name in WIDE_ELEMENTS:
        return engine.quantize(kit.tensor(values)), np.float64(
            values.astype(reference.dtype(format.element.name))
        )
    tensors = cpu_quantize(format, values)
    return tensors.map(kit.tensor), reference.dequantize(format, tensors, k)


def static_scale(rng, kind):
    scale = kind in CONFIGS and CONFIGS[kind].input_scale
    return float(np.float32(scale * rng.uniform(1, 8))) if scale else None


def single(kit, rng, kind, dtype, n, k, bias=True):
    engine = engine_for(kit, kind, dtype, n, k, "mot")
    tensors, values = random_matrix(kit, rng, engine)
    expert = Expert(values, random(rng, n, dtype) if bias else None, static_scale(rng, kind))
    scale = expert.input_scale and kit.tensor(np.float32([expert.input_scale]))
    return ExpertWeights(engine, engine.resident(tensors), optional(kit, expert.bias), scale), expert


def stack(kit, rng, kind, dtype, count, n, k, gated=False, bias=True):
    engine = engine_for(kit, kind, dtype, n, k, "moe", gated)
    resident, experts = engine.stack(count), []
    for index in range(count):
        tensors, values = random_matrix(kit, rng, engine)
        engine.overwrite(engine.expert(resident, index), tensors)
        experts.append(Expert(values, random(rng, n, dtype) if bias else None, static_scale(rng, kind)))
    biases = kit.tensor(np.stack([expert.bias for expert in experts])) if bias else None
    scales = experts[0].input_scale and kit.tensor(np.float32([expert.input_scale for expert in experts]))
    return ExpertWeights(engine, resident, biases, scales), experts


def optional(kit, array):
    return None if array is None else kit.tensor(array)
