"""The keywords that several layers share, as types, so that editors offer them and checkers refuse others."""

from collections.abc import Callable
from typing import Any, Generic, TypedDict

from qlayers._framework.protocol import Module, TensorT


class PlacementOptions(TypedDict, total=False):
    """Where a layer's weights lie, and in what form."""

    params_dtype: Any
    scale_dtype: Any
    device: Any
    method: str | None
    prefix: str
    tp_group: Any
    tp_rank: int | None
    tp_size: int | None
    disable_tp: bool


class ParallelOptions(PlacementOptions, total=False):
    """See `ColumnParallelLinear`."""

    skip_bias_add: bool
    return_bias: bool
    act_order: bool


class ColumnOptions(ParallelOptions, total=False):
    gather_output: bool


class RowOptions(ParallelOptions, total=False):
    input_is_parallel: bool
    reduce_results: bool


class LinearOptions(ColumnOptions, RowOptions, total=False):
    """Those of any tensor-parallel layer with one part."""


class MLPOptions(PlacementOptions, total=False):
    """See `GatedMLP`."""

    activation: str
    swiglu_limit: float | None
    output_size: int | None
    down_bias: bool | None
    reduce_results: bool


class MoEOptions(PlacementOptions, Generic[TensorT], total=False):
    """See `FusedMoE`."""

    has_bias: bool
    activation: str
    swiglu_limit: float | None
    renormalize: bool
    scoring_func: str
    use_grouped_topk: bool
    num_expert_group: int | None
    topk_group: int | None
    e_score_correction_bias: TensorT | None
    routed_scaling_factor: float
    custom_routing_function: Callable[..., tuple[TensorT, TensorT]] | None
    hash_indices_table: TensorT | None
    apply_router_weight_on_input: bool
    enable_force_load_balance: bool
    shared_experts: Module | None
    reduce_results: bool
    ep_group: Any
    ep_rank: int | None
    ep_size: int | None
    expert_map: Any
    num_redundant_experts: int
    log2phy: Any
