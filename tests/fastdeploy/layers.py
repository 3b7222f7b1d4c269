"""Small Paddle layers that make FastDeploy's calls in its order, under its class and attribute names.

They cover its own quantized formats, and faults. `tests/serving` runs the rest in its real source.
"""

import contextlib
import re
from types import SimpleNamespace

import pytest

paddle = pytest.importorskip("paddle")


def settings(config, loader="default_v1", format="paddle", rank=0, ranks=1, quantized=False, **loading):
    return SimpleNamespace(
        quant_config=config,
        load_config=SimpleNamespace(load_choices=loader, **loading),
        model_config=SimpleNamespace(model_format=format, is_quantized=quantized),
        parallel_config=SimpleNamespace(tensor_parallel_rank=rank, tensor_parallel_size=ranks),
    )


def build(kind, fd, *arguments, **options):
    with paddle.LazyGuard() if fd.load_config.load_choices == "default_v1" else contextlib.nullcontext():
        return kind(fd, *arguments, **options)


def load_weights(layer, tensors, finish=True):
    """`default_v1`, for tuples of a parameter's name, a tensor and the loader's keywords."""
    parameters, floats = dict(layer.named_parameters()), layer.fd_config.quant_config.is_checkpoint_bf16
    with paddle.no_grad():
        for name, tensor, where in tensors:
            parameter = parameters[name]
            parameter.weight_loader(parameter, tensor, **where)
            if floats and re.search("weight$", name):
                track = getattr(parameter, "tensor_track", "untracked")
                if track == "untracked" or (track is not None and track.is_fully_copied()):
                    layer.quant_method.process_weights_after_loading(layer)
    if finish and not floats:
        layer.quant_method.process_weights_after_loading(layer)
    for sublayer in layer.sublayers() if finish else ():
        sublayer.process_weights_after_loading()
    return layer


def _along(tensor, last, start, stop):
    return tensor[..., start:stop] if last else tensor[start:stop]


class ReplicatedLinear(paddle.nn.Layer):
    output_dim = "absent"

    def __init__(self, fd, k, n, with_bias=False, dtype="bfloat16"):
        super().__init__()
        self.fd_config, self.prefix, self.with_bias = fd, "model.proj", with_bias
        self.rank, self.ranks = vars(fd.parallel_config).values()
        self.is_quantized = fd.model_config.is_quantized
        self.weight_key = "model.proj." + ("quant_weight" if self.is_quantized else "weight")
        self.weight_scale_key = "model.proj.weight_scale"
        self.weight_dtype, self.weight_shape = dtype, self.share(k, n)
        assert fd.quant_config.get_quant_method(self)
        self.quant_method = fd.quant_config.get_quant_method(self)
        self.bias = None
        if with_bias:
            self.bias = self.create_parameter(self.weight_shape[1:], dtype=dtype, is_bias=True)
            self.bias.weight_loader = lambda bias, tensor: bias.copy_(tensor, False)
        split = {} if self.output_dim == "absent" else {"output_dim": self.output_dim}
        loader = getattr(self, "weight_loader", self.default_loader)
        self.quant_method.create_weights(
            layer=self, weight_loader=loader, model_format=fd.model_config.model_format, **split
        )

    def share(self, k, n):
        return [k, n]

    def default_loader(self, parameter, tensor):
        if (last := getattr(parameter, "output_dim", None)) is not None:
            size = tensor.shape[int(last)] // self.ranks
            tensor = _along(tensor, last, self.rank * size, (self.rank + 1) * size)
        assert parameter.shape == tensor.shape
        parameter.copy_(tensor, False)

    def load_part(self, parameter, tensor, size, turn, start):
        last = getattr(parameter, "output_dim", self.fd_config.model_config.model_format != "torch")
        if not parameter._is_initialized():
            parameter.initialize()
        parameter.tensor_track.mark(start=start, end=start + size)
        piece = _along(tensor, last, turn * size, (turn + 1) * size)
        _along(parameter, last, start, start + size).copy_(piece, False)

    def load_state_dict(self, state):
        if self.is_quantized:
            self.quant_method.process_prequanted_weights(self, state)
        else:
            self.quant_method.process_loaded_weights(self, state.pop(self.weight_key))
        if self.with_bias:
            self.bias.set_value(state.pop("model.proj.bias"))

    def forward(self, x):
        return self.quant_method.apply(self, x)


class ColumnParallelLinear(ReplicatedLinear):
    output_dim = True

    def share(self, k, n):
        return [k, n // self.ranks]


class RowParallelLinear(ReplicatedLinear):
    """It leaves out the all-reduce that follows `apply`."""

    output_dim = False

    def share(self, k, n):
        return [k // self.ranks, n]


class MergedColumnParallelLinear(ColumnParallelLinear):
    def weight_loader(self, parameter, tensor, loaded_shard_id):
        size = self.weight_shape[1] // 2
        self.load_part(parameter, tensor, size, self.rank, size * (loaded_shard_id == "up"))


class QKVParallelLinear(ColumnParallelLinear):
    num_heads, kv_num_heads, head_dim = 4, 1, 48

    def share(self, k, n):
        self.num_heads_per_rank, self.kv_num_heads_per_rank = self.num_heads // self.ranks, 1
        return [k, (self.num_heads_per_rank + 2) * self.head_dim]

    def weight_loader(self, parameter, tensor, loaded_shard_id):
        queries = self.num_heads_per_rank * self.head_dim
        if loaded_shard_id == "q":
            self.load_part(parameter, tensor, queries, self.rank, 0)
        else:
            start = queries + self.head_dim * (loaded_shard_id == "v")
            self.load_part(parameter, tensor, self.head_dim, 0, start)


class FusedMoE(paddle.nn.Layer):
    """It leaves out the all-reduce that follows `apply`."""

    def __init__(self, fd, experts, hidden, inner, **attributes):
        super().__init__()
        self.fd_config, self.is_quantized = fd, fd.model_config.is_quantized
        self.tp_rank, self.tp_size = vars(fd.parallel_config).values()
        self.num_experts = self.num_local_experts = experts
        self.hidden_size, self.moe_intermediate_size = hidden, inner // self.tp_size
        self.weight_key_map = {
            f"{name}_expert_{kind}_key": f"experts.{{}}.{name}.{kind}"
            for name in ("up_gate_proj", "down_proj")
            for kind in ("weight", "weight_scale")
        }
        usual = {
            **{"top_k": 2, "topk_method": "", "n_group": -1, "topk_group": -1, "renormalize": False},
            **{"routed_scaling_factor": 1.0, "ep_size": 1, "expert_id_offset": 0, "layer_idx": 3},
            **{"weight_dtype": "bfloat16", "use_method": "cutlass", "reduce_results": True},
        }
        vars(self).update(usual | attributes)
        assert fd.quant_config.get_quant_method(self)
        self.quant_method = fd.quant_config.get_quant_method(self)
        self.gate_correction_bias = None
        self.quant_method.create_weights(
            self,
            weight_loader=None,
            model_format=fd.model_config.model_format,
            num_experts=experts,
            hidden_size=hidden,
            moe_intermediate_size=self.moe_intermediate_size,
        )

    def load_experts_weight(self, state, up_gate_key, down_key, is_rearrange=False):
        ids = [self.expert_id_offset + index for index in range(self.num_experts)]
        return *([state[key.format(id)] for id in ids] for key in (up_gate_key, down_key)), ids, ids

    def extract_moe_ffn_weights(self, state):
        return self.load_experts_weight(state, *list(self.weight_key_map.values())[::2])

    def load_state_dict(self, state):
        if self.is_quantized:
            self.quant_method.process_prequanted_weights(self, state, False)
        else:
            self.quant_method.process_loaded_weights(self, state)

    def forward(self, x, gate, hook=None, fc1=None, fc2=None):
        return self.quant_method.apply(self, x, gate, hook, None, fc1, fc2)
