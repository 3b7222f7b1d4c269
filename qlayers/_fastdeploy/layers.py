"""Reads FastDeploy's layers: which share of a checkpoint they hold, and how they route."""

from typing import Any

from qlayers._fastdeploy.settings import caches_weights
from qlayers._framework.protocol import Module
from qlayers._sharding.shard import Shard, by_columns, by_heads, by_rows

# FastDeploy's names for the parts of a merged layer, and of an expert.
LINEAR_PARTS = {"gate": 0, "up": 1, "q_a": 0, "kv_a": 1}
EXPERT_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_GATES = {"swiglu": "silu", "swigluoai": "swigluoai"}


def kind_of(layer: Module) -> str | None:
    if hasattr(layer, "moe_intermediate_size"):
        return "moe"
    return "linear" if hasattr(layer, "weight_shape") else None


def uses_loaders(layer: Module) -> bool:
    """The other way is to hand each layer a state dict that is already cut for its rank."""
    return layer.fd_config.load_config.load_choices in ("default_v1", "dummy")


def shares_memory(load_config: Any) -> bool:
    """For reinforcement learning, FastDeploy swaps the memory behind the tensors of the state dict."""
    return getattr(load_config, "dynamic_load_weight", False)


def is_dummy(layer: Module) -> bool:
    return layer.fd_config.load_config.load_choices == "dummy"


def is_quantized(layer: Module) -> bool:
    """By any method, for a linear or MoE layer. FastDeploy's float methods have no config."""
    return bool(kind_of(layer) and getattr(getattr(layer, "quant_method", None), "quant_config", None))


def has_ours(fd_config: Any) -> bool:
    """Whether a layer of the model is served by qlayers."""
    return getattr(fd_config, "has_qlayers", False)


def most_tokens(layer: Module) -> int:
    """That one step may have."""
    return getattr(getattr(layer.fd_config, "scheduler_config", None), "max_num_batched_tokens", None) or 8192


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
        # It learns the sizes of its parts only once it is built.
        return by_rows(k, getattr(layer, "output_sizes", [n]), 0, 1, fused=True)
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


def expert_options(layer: Module) -> dict[str, Any]:
    """For `FusedMoE`. The sums over ranks are left to FastDeploy."""
    rank, ranks = (layer.tp_rank, layer.tp_size) if gets_whole_tensors(layer) else (0, 1)
    options = {
        "num_experts": layer.num_local_experts * layer.ep_size,
        "top_k": layer.top_k,
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.moe_intermediate_size * ranks,
        "params_dtype": layer.weight_dtype,
        "has_bias": getattr(layer, "with_bias", False),
        "activation": _GATES[getattr(layer, "activation", "swiglu")],
        "reduce_results": False,
        "tp_rank": rank,
        "tp_size": ranks,
        "prefix": f"layers.{layer.layer_idx}.experts",
    }
    if layer.ep_size > 1:
        options |= {"ep_rank": layer.ep_rank, "ep_size": layer.ep_size}
    return options | routing_options(layer)


def first_expert(layer: Module) -> int:
    """The checkpoint's number for the first expert of rank 0. ERNIE-VL has two layers in a block."""
    return layer.expert_id_offset - (layer.ep_rank * layer.num_local_experts if layer.ep_size > 1 else 0)


def check_loading(layer: Module, takes_codes: bool) -> None:
    """FastDeploy caches what it quantizes on load, under a name that its own methods would read too."""
    reads_cache = getattr(layer.fd_config.model_config, "enable_cache", False)
    writes_cache = layer.fd_config.load_config.load_choices == "default_v1" and not takes_codes
    if caches_weights() and (reads_cache or writes_cache):
        raise NotImplementedError(
            "qlayers cannot use FastDeploy's weight cache; unset FD_ENABLE_MODEL_LOAD_CACHE. "
            "To start without quantizing each time, serve the output of `qlayers quantize`"
        )


def check_experts(layer: Module) -> None:
    if (activation := getattr(layer, "activation", "swiglu")) not in _GATES:
        raise NotImplementedError(f"qlayers serves {' and '.join(_GATES)} experts, not {activation}")
    if getattr(layer, "with_bias", False) and not gets_whole_tensors(layer):
        raise NotImplementedError(
            "experts with a bias need the default_v1 loader and an unsharded checkpoint"
        )
    if layer.ep_size > 1:
        if layer.num_experts % layer.ep_size:
            raise ValueError(f"{layer.num_experts} experts cannot be divided among {layer.ep_size} ranks")
        if layer.fd_config.eplb_config.enable_eplb or layer.fd_config.eplb_config.redundant_experts_num:
            raise NotImplementedError("qlayers' experts do not follow enable_eplb or redundant_experts_num")
        if layer.fd_config.parallel_config.use_internode_ll_two_stage:
            raise NotImplementedError("qlayers' experts do not take use_internode_ll_two_stage's FP8 tokens")
    is_old = type(layer).__module__.startswith("fastdeploy.") and not hasattr(layer, "forward_normal")
    if is_old and layer.tp_size > 1 and layer.reduce_results:
        raise NotImplementedError(
            "this FastDeploy may leave the experts' all-reduce to its own methods; "
            "upgrade it to use qlayers with tensor parallelism"
        )
