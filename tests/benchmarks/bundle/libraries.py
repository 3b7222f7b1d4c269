"""Loads the libraries that `setup.sh` unpacked."""

import importlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import torch

ROOT = Path(os.environ.get("PEERS_ROOT", "/tmp/peers"))
# vLLM's ScalarType ids.
UINT4B8, UINT8B128, FP4 = 1125899907892224, 1125899923621888, 562949953487106


def site_module(name):
    if str(ROOT / "site") not in sys.path:
        sys.path.append(str(ROOT / "site"))
    return importlib.import_module(name)


@cache
def vllm_ops(name="_C"):
    torch.ops.load_library(str(ROOT / "vllm" / f"{name}_stable_libtorch.abi3.so"))
    return getattr(torch.ops, name)


@cache
def deep_gemm():
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(ROOT / "deep_gemm_cache"))
    os.environ.setdefault("DG_JIT_NVCC_COMPILER", shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    return site_module("deep_gemm")
