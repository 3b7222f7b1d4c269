"""Reads FastDeploy's layers: which share of a checkpoint they hold, and how they route."""

from typing import Any

from qlayers._framework.protocol import Module
from qlayers._sharding.shard import Shard, by_columns, by_heads, by_rows

# FastDeploy's names for the parts of a merged layer, and of an expert.
LINEAR_PARTS = {"gate": 0, "up": 1, "q_a": 0, "kv_a": 1}
EXPERT_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


def kind_of(layer: Module) -> str | None:
    if hasattr(layer, "moe_intermediate_size"):
        return "moe"
    return "linear" if hasattr(layer, "weight_shape") else None


def uses_loaders(layer: Module) -> bool:
    """The other way is to hand each layer a state dict that is already cut for its rank."""
    return layer.fd_config.load_config.load_choices == "default_v1"


def gets_whole_tensors(layer: Module) -> bool:
    return uses_loaders(layer) and not getattr(layer.fd_config.load_config, "is_pre_sharded", False)


def local_shard(layer: Module) -> Shard:
    """The rank's matrix, taken for a whole one."""
    k, n = layer.weight_shape
    return by_rows(k, [n], 0, 1)


def checkpoint_shard(layer: Module, output_dim: bool | None) -> Shard:
    """Where the rank's matrix lies in the tensors that its loaders get."""
    (k, n), rank, ranks = layer.weight_shape, 0, 1
    if output_dim is not None and gets_whole_tensors(layer):
        parallel = layer.fd_config.parallel_config
        rank, ranks = parallel.tensor_parallel_rank, parallel.tensor_parallel_size
    classes = {kind.__name__ for kind in type(layer).__mro__}
    if "QKVParallelLinear" in classes:
        whole = layer.num_heads, layer.kv_num_heads
        heads = whole if ranks > 1 else (layer.num_heads_per_rank, layer.kv_num_heads_per_rank)
        return by_heads(k, layer.head_dim, layer.head_dim, *heads, rank, ranks)
    if "MergedColumnParallelLinear" in classes:
        return by_rows(k, [n * ranks // 2] * 2, rank, ranks, fused=True)
    if "MergedReplicatedLinear" in classes:
        return by_rows(k, layer.output_sizes, 0, 1, fused=True)
    if hasattr(layer, "weight_loader"):
        raise NotImplementedError(
            f"qlayers does not know how {type(layer).__name__} divides a quantized checkpoint; load floats"
        )
    if output_dim is False:
        return by_columns(k * ranks, n, rank, ranks)
    return by_rows(k, [n * ranks], rank, ranks)


def routing_options(layer: Module) -> dict[str, Any]:
    """For `FusedMoE`. Only `noaux_tc` heeds the layer's groups, `renormalize` and scaling factor."""
    if layer.topk_method != "noaux_tc":
        return {"scoring_func": "softmax", "renormalize": True}
    return {
        "scoring_func": "sigmoid",
        "renormalize": getattr(layer, "renormalize", True),
        "use_grouped_topk": True,
        "num_expert_group": max(layer.n_group, 1),
        "topk_group": max(layer.topk_group, 1),
        "routed_scaling_factor": layer.routed_scaling_factor,
    }


def check_loading(layer: Module) -> None:
    if getattr(layer.fd_config.load_config, "dynamic_load_weight", False):
        raise NotImplementedError(
            "qlayers cannot serve with dynamic_load_weight, which writes FastDeploy's own layouts in place"
        )


def check_experts(layer: Module) -> None:
    if layer.ep_size > 1:
        raise NotImplementedError("qlayers has no expert parallelism in FastDeploy; use tensor parallelism")
    if getattr(layer, "with_bias", False) or getattr(layer, "activation", "swiglu") != "swiglu":
        raise NotImplementedError("in FastDeploy, qlayers serves only swiglu experts without a bias")
    is_old = type(layer).__module__.startswith("fastdeploy.") and not hasattr(layer, "forward_normal")
    if is_old and layer.tp_size > 1 and layer.reduce_results:
        raise NotImplementedError(
            "this FastDeploy may leave the experts' all-reduce to its own methods; "
            "upgrade it to use qlayers with tensor parallelism"
        )
