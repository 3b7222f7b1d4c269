"""Triton as a compiler only: a program and a target in, a binary out, with no framework or device."""

import hashlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from shared_kernels.forking import compiling
from shared_kernels.formats import E4M3, INT8, Element
from shared_kernels.gpu.cache import cached

_STRUCT_LETTERS = {"i32": "i", "i64": "q", "fp32": "f"}
SCRATCH_POINTERS = (0, 0)  # Triton adds two parameters, for scratch memory that no kernel here needs.


class Target(NamedTuple):
    platform: str
    architecture: str  # such as "sm_90" or "gfx942"

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for other vendors."""
        return int(self.architecture.removeprefix("sm_").rstrip("af")) if self.platform == "gpu" else 0

    @property
    def lanes(self) -> int:
        return 64 if self.architecture.startswith("gfx9") else 32

    @property
    def fast_elements(self) -> tuple[Element, ...]:
        """Those that its tensor cores take at twice the rate of 16 bits. gfx942's FP8 is another type."""
        if self.capability >= 89 or self.architecture == "gfx950":
            return INT8, E4M3
        return (INT8,) if self.capability >= 80 or self.architecture == "gfx942" else ()

    @property
    def shared_bytes(self) -> int:
        """What a program can have on the smallest card of its family."""
        return 1024 * (227 if self.capability in (90, 100) else 99 if self.capability >= 80 else 64)


class Binary(NamedTuple):
    image: bytes
    name: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Program:
    """One variant of a kernel. Programs are made once, and compare by identity."""

    kernel: str  # "module.function", within `kernels`
    types: tuple[Any, ...]  # of the run-time parameters, as `operands` spells them
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 1
    fused_multiply_add: bool = False

    @property
    def function(self) -> Any:
        module, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"shared_kernels.triton.kernels.{module}"), name)

    @property
    def signature(self) -> list[str]:
        """The `struct` format of each parameter of the binary."""
        kinds = [_without_promises(kind) for _, kind in _leaves(self.types)]
        letters = ["P" if kind.startswith("*") else _STRUCT_LETTERS[kind] for kind in kinds]
        return letters + ["P"] * len(SCRATCH_POINTERS)

    def compile(self, target: Target) -> Any:
        """Triton's own result, with every stage of it."""
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        names = self.function.arg_names
        signature = dict(zip(names, _without_promises(self.types), strict=False))
        signature |= dict.fromkeys(names[len(self.types) :], "constexpr")
        promises = {
            path: [["tt.divisibility", int(kind.partition(":")[2])]]
            for path, kind in _leaves(self.types)
            if ":" in kind
        }
        options = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": self.fused_multiply_add,
        }
        if target.capability:
            gpu = GPUTarget("cuda", target.capability, target.lanes)
            options |= {"enable_reflect_ftz": False}
        else:
            gpu = GPUTarget("hip", target.architecture, target.lanes)
        with compiling:
            return triton.compile(ASTSource(self.function, signature, self.constants, promises), gpu, options)

    def binary(self, target: Target) -> Binary:
        def build() -> bytes:
            compiled = self.compile(target)
            facts = compiled.metadata
            if getattr(facts, "global_scratch_size", 0) or getattr(facts, "profile_scratch_size", 0):
                raise RuntimeError(
                    f"Triton compiled {self.kernel} to need scratch memory, which it cannot get"
                )
            header = facts.name, facts.num_warps * facts.target.warp_size, facts.shared
            return json.dumps(header).encode() + b"\n" + compiled.kernel

        header, _, image = cached(f"{toolchain()} {target} {self}", build).partition(b"\n")
        return Binary(image, *json.loads(header))


@cache
def toolchain() -> str:
    """Names all that a binary depends on besides its program and target."""
    import triton

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return f"triton {triton.__version__} {hashlib.sha256(sources).hexdigest()}"


def _leaves(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(types, str):
        yield path, types
    else:
        for index, field in enumerate(types):
            yield from _leaves(field, (*path, index))


def _without_promises(types: Any) -> Any:
    if isinstance(types, str):
        return types.partition(":")[0]
    return getattr(types, "_make", tuple)(map(_without_promises, types))
