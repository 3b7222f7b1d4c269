"""The method for FastDeploy's `FusedMoE`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from paddle_impl.integrations.fastdeploy.method import QuantMethod, as_tensor, look_up
from paddle_impl.moe import FusedMoE
from qlayers._fastdeploy import layers

_PROJECTIONS = {"up_gate_proj": "w13", "down_proj": "w2"}
Sublayer = Callable[[Tensor], Tensor]


class MoEMethod(QuantMethod):
    """Each expert is quantized as it comes, so no float stack of them is ever held."""

    _kind = "moe"

    def init_ep(self, layer: Any) -> None:
        layers.check_experts(layer)

    def create_weights(self, layer: Any, **attrs: Any) -> None:
        layers.check_loading(layer)
        layers.check_experts(layer)
        self.model_format, self._first = attrs.get("model_format"), layer.expert_id_offset
        rank, ranks = (layer.tp_rank, layer.tp_size) if layers.gets_whole_tensors(layer) else (0, 1)
        experts = FusedMoE(
            layer.num_local_experts,
            layer.top_k,
            layer.hidden_size,
            layer.moe_intermediate_size * ranks,
            quant_config=self.scheme,
            params_dtype=layer.weight_dtype,
            reduce_results=False,
            tp_rank=rank,
            tp_size=ranks,
            device=self._device,
            prefix=f"layers.{layer.layer_idx}.experts",
            **layers.routing_options(layer),
        )
        self._adopt(layer, experts)
        if layers.uses_loaders(layer):
            names = {"weight": "weight"} if self.quant_config.is_checkpoint_bf16 else self._stored().names
            for theirs, ours in _PROJECTIONS.items():
                for key, name in names.items():
                    self._add_inlet(layer, f"{theirs}_{key}", partial(self._load, experts, ours, name))

    def process_loaded_weights(self, layer: Any, state_dict: dict[str, Any]) -> None:
        """Quantizes the rank's float experts."""
        stacks = layer.extract_moe_ffn_weights(state_dict)[:2]
        for (theirs, ours), matrices in zip(_PROJECTIONS.items(), stacks, strict=True):
            for expert, matrix in enumerate(matrices):
                floats = self._stored().floats(as_tensor(matrix), f"expert {expert}'s {theirs}")
                layer.quantized._load(f"{ours}_weight", floats, None, expert)
        self._finish(layer)

    def process_prequanted_weights(
        self, layer: Any, state_dict: dict[str, Any], is_rearrange: bool = False
    ) -> None:
        stored = self._stored()._replace(config=self.quant_config._scheme(layer, prequantized=True))
        state_dict = dict(state_dict) if isinstance(state_dict, list) else state_dict
        keys = [layer.weight_key_map[f"{theirs}_expert_weight_key"] for theirs in _PROJECTIONS]
        *stacks, ids, _ = layer.load_experts_weight(state_dict, *keys, is_rearrange)
        taken = set()
        for (theirs, ours), key, matrices in zip(_PROJECTIONS.items(), keys, stacks, strict=True):
            for expert, (id, matrix) in enumerate(zip(ids, matrices, strict=True)):
                scale_key = layer.weight_key_map[f"{theirs}_expert_weight_scale_key"].format(id)
                codes = stored.codes(as_tensor(matrix), key.format(id))
                scales = stored.scales(look_up(state_dict, scale_key), scale_key)
                layer.quantized._load(f"{ours}_weight", codes, None, expert)
                layer.quantized._load(f"{ours}_{stored.scale_name}", scales, None, expert)
                taken.add(scale_key)
        self._finish(layer)
        for key in taken:
            del state_dict[key]

    def process_weights_after_loading(self, layer: Any) -> None:
        self._finish(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        gate: Sublayer,
        topk_ids_hookfunc: Callable[..., Any] | None = None,
        shared_experts: Sublayer | None = None,
        fc1_latent_proj: Sublayer | None = None,
        fc2_latent_proj: Sublayer | None = None,
    ) -> Tensor:
        """The rank's part of the sum. Like FastDeploy's methods, it leaves `shared_experts` to the model."""
        if x.shape[0] == 0:
            return paddle.zeros_like(x)
        experts, bias = layer.quantized, layer.gate_correction_bias
        # Read at each call: the model owns it, and gives it memory and values after this layer is built.
        vars(experts)["e_score_correction_bias"] = None if bias is None else bias.detach().flatten()
        logits = gate(x)
        if fc1_latent_proj is not None:
            x = fc1_latent_proj(x)
        if topk_ids_hookfunc is None:
            y = experts(x, logits)
        else:
            weights, ids = experts.select_experts(x, logits)
            topk_ids_hookfunc(topk_ids=ids.cast("int64"))
            y = experts(x, topk_ids=ids, topk_weights=weights)
        return y if fc2_latent_proj is None else fc2_latent_proj(y)

    def _load(
        self,
        experts: FusedMoE,
        projection: str,
        name: str,
        param: Tensor,
        loaded_weight: Any,
        expert_id: int | None,
        shard_id: str | None = None,
    ) -> None:
        """With no `expert_id`, the tensor has all experts on its first axis."""
        label, count = f"{experts.prefix}.{projection}_{name}", experts.num_experts
        if expert_id is None:
            stack = as_tensor(loaded_weight)
            if stack.shape[0] != count:
                raise ValueError(f"{label} must have {count} experts on its first axis, got {stack.shape}")
            for index in range(count):
                self._load(experts, projection, name, param, stack[index], self._first + index, shard_id)
        elif 0 <= expert_id - self._first < count:  # the others are another layer's, as in ERNIE-VL
            stored, tensor = self._stored(self.model_format), as_tensor(loaded_weight)
            is_float = self.quant_config.is_checkpoint_bf16
            tensor = stored.floats(tensor, label) if is_float else stored.tensor(name, tensor, label)
            part = layers.EXPERT_PARTS.get(str(shard_id), shard_id)
            experts._load(f"{projection}_{name}", tensor, part, expert_id - self._first)
