"""Writes small checkpoints, and builds the models that they load into."""

import json
import shutil

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from tests.checks import ROOT
from tests.kits import random
from tests.reference import dtype

SAMPLES = ROOT / "tests" / "data" / "checkpoints"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}


def read(file):
    return {
        name: np.frombuffer(entry["data"], dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"]).copy()
        for name, entry in deserialize(file.read_bytes())
    }


def sample(name):
    """Its options, its tensors and the weight that they stand for."""
    options = json.loads((SAMPLES / name / "config.json").read_text())["quantization_config"]
    expected = read(SAMPLES / name / "expected.safetensors")["proj.weight"]
    return options, read(SAMPLES / name / "model.safetensors"), expected


def write(folder, options, tensors, shards=1):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"quantization_config": options}))
    files = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    homes = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: t.copy() for name, t in tensors.items() if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def under(path, **tensors):
    return {f"{path}.{name}": tensor for name, tensor in tensors.items()}


def words(fields, bits):
    """Each row's unsigned fields in int32 words, from the low bits up."""
    count = 32 // bits
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % count)]).astype(np.uint32)
    shifted = padded.reshape(len(fields), -1, count) << np.arange(0, 32, bits, dtype=np.uint32)
    return shifted.sum(-1, dtype=np.uint32).view(np.int32)


def gptq(rng, path, n, k, bits=4, group=32, version=1, codes=None, zeros=None, order=None):
    """A layer's tensors, and its weight. `order` shuffles the groups, as act-order does."""
    group_of = np.arange(k) // (k if group == -1 else group)
    shape = n, group_of[-1] + 1
    group_of = group_of if order is None else group_of[order]
    codes = rng.integers(0, 2**bits, (n, k)) if codes is None else np.full((n, k), codes)
    zeros = rng.integers(0, 2**bits, shape) if zeros is None else np.full(shape, zeros)
    scales = rng.uniform(0.001, 0.01, shape).astype(np.float16)
    qzeros = words(zeros.T, bits) - (words(np.ones_like(zeros.T), bits) if version == 1 else 0)
    tensors = under(
        path, qweight=words(codes, bits).T, qzeros=qzeros, scales=scales.T, g_idx=group_of.astype(np.int32)
    )
    return tensors, (codes - zeros[:, group_of]) * scales[:, group_of].astype(np.float64)


def holder(kit, **children):
    module = kit.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def linear(kit, n, k, name="float32", bias=False):
    rng = np.random.default_rng(0)
    return kit.float_linear(random(rng, (n, k), name), random(rng, n, name) if bias else None)


def model_for(kit, tensors, expected):
    return holder(kit, proj=linear(kit, *expected.shape, expected.dtype.name, "proj.bias" in tensors))


def weight_of(kit, layer):
    return kit.weight_array(layer.dequantized_weight())
