"""Launches the kernels that route and group. With few tokens they are one, which also quantizes x."""

from functools import cache
from math import prod
from typing import NamedTuple

from shared_kernels.cuda.compiler import CUDA_TYPES, Program
from shared_kernels.cuda.conversion import Team, quantize_constants, team_for
from shared_kernels.cuda.plain import MATRIX, PLAIN, matrix_arguments, plain_arguments
from shared_kernels.dlpack import View
from shared_kernels.formats import Format, ceil_div, spans_rows
from shared_kernels.gpu.driver import Device
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import Choosing, Quantizing, Routing, Tiles

INDICES, TILES = "Pqii", "PPii"  # the structs of tiles.cuh
_ROUTER, _GROUPING = f"{MATRIX}PPif", f"PP{TILES}iii"
_ROUTING_THREADS, _THREADS = 128, 1024
_JOINT_THREADS = 512  # of a launch that does more than group
_MOST_EXPERTS = 4096  # whose counts fit shared memory
_MOST_JOINT_EXPERTS = 2048  # whose counts leave some for the other work
_MOST_JOINT_TOKENS = 32  # that one block routes sooner than a further launch
_MOST_JOINT_VALUES = 2**21  # of x. More need the blocks that suit the quantizer.


class Router(NamedTuple):
    """What routing is compiled for."""

    routing: Routing
    experts: int
    dtype: str

    @classmethod
    def of(cls, choosing: Choosing) -> "Router":
        return cls(choosing.routing._replace(scale=1.0), choosing.logits.shape[1], choosing.logits.dtype)

    def constants(self) -> dict[str, object]:
        return {
            "Logit": CUDA_TYPES[self.dtype],
            "EXPERTS": self.experts,
            "TOP_K": self.routing.top_k,
            "RENORMALIZE": self.routing.renormalize,
            "SOFTMAX": self.routing.scoring == "softmax",
            "GROUPS": self.routing.groups,
            "TOP_GROUPS": self.routing.top_groups,
        }


class Quantizer(NamedTuple):
    """What quantizing is compiled for."""

    format: Format
    dtype: str
    team: Team
    values: tuple[str, bool] | None

    def constants(self) -> dict[str, object]:
        return quantize_constants(self.format, self.dtype, "nothing", self.team, self.values)


class Grouping:
    def __init__(self, device: Device) -> None:
        self._device = device

    def route(self, choosing: Choosing, stream: int) -> None:
        kernel = _route_kernel(self._device, Router.of(choosing))
        blocks = ceil_div(choosing.logits.shape[0] * 32, _ROUTING_THREADS)
        kernel(blocks, 1, stream, *_router_arguments(choosing), choosing.ids.pointer)

    def group(
        self,
        ids: View | Choosing,
        expert_map: View | None,
        experts: int,
        local_ids: int,
        tiles: Tiles,
        stream: int,
        beside: Quantizing | None,
    ) -> bool:
        if isinstance(ids, Choosing) and not _fits_one_block(ids, experts):
            self.route(ids, stream)
            ids = ids.ids
        quantizer = self._quantizer(beside) if beside and experts <= _MOST_JOINT_EXPERTS else None
        if isinstance(ids, Choosing):
            router, source, share, blocks = Router.of(ids), _router_arguments(ids), 0, 1
        else:
            router, source, (slots,) = None, indices(ids), ids.shape
            # Every block reads all the ids, so more of them soon stop paying.
            share = max(_threads(None, quantizer), ceil_div(slots, self._device.chip.multiprocessors // 2))
            blocks = ceil_div(slots, share)
        map_at, mapped = (expert_map.pointer, expert_map.shape[0]) if expert_map else (0, 0)
        arguments = *source, map_at, local_ids, *tiles, mapped, share, blocks
        if beside and quantizer:
            format, x, out, values = beside
            blocks += quantizer.team.blocks(format, *x.shape)
            plain = plain_arguments(out._replace(codes=values[0]) if values else out, *x.shape)
            arguments += *plain, *matrix_arguments(x)
        _group_kernel(self._device, experts, router, quantizer)(blocks, 1, stream, *arguments)
        return quantizer is not None

    def _quantizer(self, quantizing: Quantizing) -> Quantizer | None:
        """A scale for the whole of x may need a launch before, or a cluster."""
        format, x, _, values = quantizing
        if spans_rows(format) or prod(x.shape) > _MOST_JOINT_VALUES:
            return None
        team = team_for(self._device.chip, format, "nothing", 1, x.shape[1]).launched_with(_JOINT_THREADS)
        return Quantizer(format, x.dtype, team, values and (values[0].dtype, values[1]))


def indices(view: View) -> tuple[int, ...]:
    return view.pointer, view.strides[0], view.shape[0], view.dtype == "int64"


def group_program(experts: int, router: Router | None = None, quantizer: Quantizer | None = None) -> Program:
    if experts > _MOST_EXPERTS:
        raise ValueError(
            f"the cuda method serves at most {_MOST_EXPERTS} experts on one GPU, got {experts}; "
            'spread them over more ranks, or use method="triton"'
        )
    constants: dict[str, object] = {
        "LOCAL_EXPERTS": experts,
        "ROUTES": bool(router),
        "QUANTIZES": bool(quantizer),
    }
    parts = "#pragma once\n"
    for header, part in ("moe/routing.cuh", router), ("convert/quantize.cuh", quantizer):
        if part:
            constants |= part.constants()
            parts += f'#include "{header}"\n'
    return Program("moe/group.cu", constants, {"moe/parts.cuh": parts}).given(
        THREADS=_threads(router, quantizer)
    )


def route_program(router: Router) -> Program:
    return Program("moe/route.cu", router.constants()).given(THREADS=_ROUTING_THREADS)


def _fits_one_block(choosing: Choosing, experts: int) -> bool:
    few = choosing.logits.shape[0] <= _MOST_JOINT_TOKENS
    return few and choosing.ids.shape[0] <= _JOINT_THREADS and experts <= _MOST_JOINT_EXPERTS


def _threads(router: Router | None, quantizer: Quantizer | None) -> int:
    return _JOINT_THREADS if router or quantizer else _THREADS


def _router_arguments(choosing: Choosing) -> tuple[float, ...]:
    routing, logits, bias, _, weights = choosing
    return *matrix_arguments(logits), bias, weights, logits.shape[0], routing.scale


@cache
def _route_kernel(device: Device, router: Router) -> Kernel:
    binary = route_program(router).binary_for(device)
    return Kernel(device, binary, "route", [_ROUTER, "P"], _ROUTING_THREADS, overlap=True)


@cache
def _group_kernel(device: Device, experts: int, router: Router | None, quantizer: Quantizer | None) -> Kernel:
    binary = group_program(experts, router, quantizer).binary_for(device)
    signature = [_ROUTER if router else INDICES, _GROUPING, *([PLAIN, MATRIX] if quantizer else [])]
    return Kernel(device, binary, "group", signature, _threads(router, quantizer), overlap=True)
