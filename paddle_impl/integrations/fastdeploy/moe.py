"""The method for FastDeploy's `FusedMoE`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.jit.sot import psdb

from paddle_impl.graphs.ops import token_op
from paddle_impl.integrations.fastdeploy.dispatch import Dispatch
from paddle_impl.integrations.fastdeploy.method import QuantMethod, SharesMemory, as_tensor, look_up
from paddle_impl.moe import FusedMoE
from qlayers._fastdeploy import layers

_PROJECTIONS = {"up_gate_proj": "w13", "down_proj": "w2"}
Sublayer = Callable[[Tensor], Tensor]


class QuantizedExperts(SharesMemory, FusedMoE):
    """A rank's experts. FastDeploy's layer has the router, and does the collectives."""


class MoEMethod(QuantMethod):
    """Each expert is quantized as it comes, so no float stack of them is ever held."""

    _kind = "moe"
    _dispatch: Dispatch | None = None

    def init_ep(self, layer: Any) -> None:
        layers.check_experts(layer)
        self._dispatch = Dispatch(layer)

    def create_weights(self, layer: Any, **attrs: Any) -> None:
        layers.check_experts(layer)
        self._first = layers.first_expert(layer)
        if self.stored_path and self._first:
            raise NotImplementedError(f"{self.stored_path} holds the experts of two layers; load floats")
        super().create_weights(layer, **attrs)
        choices = [(layer.top_k, paddle.float32), (layer.top_k, paddle.int32)]
        self._route = token_op(partial(self._choose, layer), lambda *_: choices)
        self._mix = token_op(partial(self._combine, layer), lambda x, *_: [(x.shape[-1], x.dtype)])
        self._route_and_mix = token_op(partial(self._forward, layer), lambda x, _: [(x.shape[-1], x.dtype)])

    def process_loaded_weights(self, layer: Any, state_dict: dict[str, Any]) -> None:
        """Quantizes the rank's float experts."""
        stacks = layer.extract_moe_ffn_weights(state_dict)[:2]
        for (theirs, ours), matrices in zip(_PROJECTIONS.items(), stacks, strict=True):
            for expert, matrix in enumerate(matrices, layer.expert_id_offset - self._first):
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
            pairs = zip(ids, matrices, strict=True)
            for expert, (id, matrix) in enumerate(pairs, layer.expert_id_offset - self._first):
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
        # Asking for the number of tokens would break a graph.
        if self._dispatch is None and not psdb.in_sot() and x.shape[0] == 0:
            return paddle.zeros_like(x)
        logits = gate(x)
        if fc1_latent_proj is not None:
            x = fc1_latent_proj(x)
        if topk_ids_hookfunc is None:
            y = self._route_and_mix(x, logits)
        else:
            weights, ids = self._route(x, logits)
            topk_ids_hookfunc(topk_ids=ids.cast("int64"))
            y = self._mix(x, ids, weights)
        return y if fc2_latent_proj is None else fc2_latent_proj(y)

    def _forward(self, layer: Any, x: Tensor, logits: Tensor) -> Tensor:
        if self._dispatch is None:
            return self._experts(layer, layer.gate_correction_bias)(x, logits)
        weights, ids = self._choose(layer, x, logits)
        return self._combine(layer, x, ids, weights)

    def _choose(self, layer: Any, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._experts(layer, layer.gate_correction_bias).select_experts(x, logits)

    def _combine(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._dispatch is None:
            return layer.quantized(x, topk_ids=ids, topk_weights=weights)
        return self._dispatch(layer, x, ids, weights)

    def _experts(self, layer: Any, bias: Tensor | None) -> FusedMoE:
        """The bias is read at each call: the model owns it, and loads it after this layer is built."""
        self._check_usable(layer)
        vars(layer.quantized)["e_score_correction_bias"] = None if bias is None else bias.detach().flatten()
        return layer.quantized

    def _compile(self, layer: Any) -> None:
        bias = layer.gate_correction_bias
        self._experts(layer, None if bias is None else paddle.zeros(bias.shape, bias.dtype))
        super()._compile(layer)

    def _build(self, layer: Any) -> None:
        options = layers.expert_options(layer)
        self._adopt(layer, QuantizedExperts(**options, quant_config=self.scheme, device=self._device))

    def _add_inlets(self, layer: Any) -> None:
        names = self._stored().names if self.takes_codes else {"weight": "weight"}
        for theirs, ours in _PROJECTIONS.items():
            for key, name in (names | {"bias": "bias"} if layer.quantized.has_bias else names).items():
                self._add_inlet(layer, f"{theirs}_{key}", partial(self._load, layer, ours, name))

    def _load_zeros(self, layer: Any) -> None:
        experts = layer.quantized
        hidden, inner = experts.hidden_size, experts.intermediate_size
        shapes = {"w13_weight": [hidden, 2 * inner], "w2_weight": [inner, hidden]}
        biases = {"w13_bias": [2 * inner], "w2_bias": [hidden]} if experts.has_bias else {}
        for name, shape in (shapes | biases).items():
            zeros = paddle.zeros(shape, layer.weight_dtype)
            for expert in experts._local_experts():
                experts._load(name, zeros, None, expert)

    def _load(
        self,
        layer: Any,
        projection: str,
        name: str,
        param: Tensor,
        loaded_weight: Any,
        expert_id: int | None,
        shard_id: str | None = None,
    ) -> None:
        """With no `expert_id`, the tensor has all experts on its first axis."""
        experts = layer.quantized
        label, count = f"{experts.prefix}.{projection}_{name}", experts.num_experts
        if expert_id is None:
            stack = as_tensor(loaded_weight)
            if stack.shape[0] != count:
                raise ValueError(f"{label} must have {count} experts on its first axis, got {stack.shape}")
            for index in range(count):
                self._load(layer, projection, name, param, stack[index], self._first + index, shard_id)
            return
        if not 0 <= expert_id - layer.expert_id_offset < layer.num_local_experts:
            return  # It is another rank's, or another layer's as in ERNIE-VL.
        stored, tensor = self._stored(self.model_format), as_tensor(loaded_weight)
        if name != "bias":
            tensor = stored.tensor(name, tensor, label) if self.takes_codes else stored.floats(tensor, label)
        parts = {layers.EXPERT_PARTS.get(str(shard_id), shard_id): tensor}
        if experts.activation == "swigluoai" and projection == "w13" and shard_id is None:
            if self.takes_codes:
                raise NotImplementedError(f"{label} interleaves gate and up, so it must come as floats")
            parts = {"w1": tensor[..., 0::2], "w3": tensor[..., 1::2]}
        self.prepare(layer)
        for part, values in parts.items():
            experts._load(f"{projection}_{name}", values, part, expert_id - self._first)
