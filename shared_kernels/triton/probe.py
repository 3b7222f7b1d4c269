"""Finds out whether Triton can compile for a target, by trying."""

import os
import subprocess
import sys
from functools import cache

from shared_kernels.formats import INT8, WHOLE, Format
from shared_kernels.gpu.cache import cached
from shared_kernels.triton.compiler import Target, toolchain
from shared_kernels.triton.device import PLATFORMS
from shared_kernels.triton.gemm import Problem, dense_program

_PATIENCE_SECONDS = 300


@cache
def rejection(platform: str, architecture: str) -> str | None:
    """Why Triton cannot serve an architecture such as "sm_90" or "gfx936", or None if it can."""
    if platform not in PLATFORMS:
        return f"Triton has no target for the platform {platform!r}"
    try:
        key = f"{toolchain()} accepts {platform} {architecture}"
    except ImportError as error:
        return f"Triton is not installed ({error})"
    try:
        cached(key, lambda: _compile_elsewhere(platform, architecture))
    except subprocess.CalledProcessError as error:
        lines = [line.strip() for line in error.stderr.decode(errors="replace").strip().splitlines()]
        telling = [line for line in lines if "error:" in line.lower()] or lines[-1:]
        detail = telling[0].rpartition("error: ")[2] if telling else f"exit status {error.returncode}"
        return f"Triton cannot compile for {architecture}: {detail}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"Triton could not be tried for {architecture}: {error}"
    return None


def _compile_elsewhere(platform: str, architecture: str) -> bytes:
    """In another process, because LLVM may abort on a target that it does not know."""
    command = [sys.executable, "-P", "-m", __name__, platform, architecture]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run(command, env=environment, capture_output=True, check=True, timeout=_PATIENCE_SECONDS)
    return b""


def _compile_smallest_gemm(target: Target) -> None:
    problem = Problem.of(target, Format(INT8, (1, WHOLE), "bfloat16"), "bfloat16", "bfloat16", 16, 16)
    dense_program(problem, problem.tiles[0]).compile(target)


if __name__ == "__main__":
    _compile_smallest_gemm(Target(*sys.argv[1:]))
