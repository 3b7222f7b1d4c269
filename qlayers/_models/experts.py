"""Libraries' modules of fused experts, and what takes their place: a `FusedMoE`, or a `Linear` each."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from math import inf
from typing import Any, NamedTuple, get_args

import numpy as np

from qlayers._config.config import QuantConfig
from qlayers._engines.fallback.experts import join
from qlayers._framework.arrays import workspace
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Models, Module, Tensor
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._weight.quantize import spec_for
from shared_kernels.epilogue import Gate, GateFunction
from shared_kernels.formats import FLOAT_DTYPES, ceil_div

WEIGHTS, BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_PROBES = 1024


class Layout(NamedTuple):
    """How a module holds its experts, and what it computes."""

    num_experts: int
    hidden: int
    intermediate: int
    transposed: bool  # matrices are [K, N]
    interleaved: bool  # gate and up rows alternate
    has_bias: bool
    gate: Gate
    dense: bool = False  # It is given every token once for each expert, and no choices.
    weighs_all: bool = False  # It is given a routing weight for every expert, not only for those chosen.

    @property
    def names(self) -> tuple[str, ...]:
        return WEIGHTS + BIASES * self.has_bias

    def parts(self, module: Module) -> Iterator[tuple[str, str, Tensor]]:
        """Views of all experts' `[N, K]` matrices and biases, by `FusedMoE`'s parameter and shard id."""
        for name, own in zip(("w13_weight", "w2_weight", "w13_bias", "w2_bias"), self.names, strict=False):
            tensor, size = getattr(module, own).detach(), self.intermediate
            tensor = tensor.mT if self.transposed and own in WEIGHTS else tensor
            if name.startswith("w2"):
                yield name, "w2", tensor
            else:
                yield name, "w1", tensor[:, 0::2] if self.interleaved else tensor[:, :size]
                yield name, "w3", tensor[:, 1::2] if self.interleaved else tensor[:, size:]

    def options(self, module: Module) -> dict[str, Any]:
        """For a layer that stands in for the module."""
        top_k = None if self.dense else getattr(getattr(module, "config", None), "num_experts_per_tok", None)
        return {
            "num_experts": self.num_experts,
            "top_k": min(top_k or 1, self.num_experts),
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "params_dtype": module.gate_up_proj.dtype,
            "has_bias": self.has_bias,
            "activation": self.gate.function,
            "swiglu_limit": self.gate.limit,
            "disable_tp": True,
        }


def holds_fused_experts(models: Models, module: Module) -> bool:
    """Of any kind, known or not."""
    is_named = any("expert" in kind.__name__.lower() for kind in type(module).__mro__)
    if isinstance(module, MoEMixin) or not is_named:
        return False
    stacked = any(tensor.ndim == 3 for tensor in models.own_tensors(module))
    return stacked or {"w1", "v1", "w2"} <= module._parameters.keys()  # DBRX's are flat.


def follows_interface(module: Module) -> bool:
    """transformers' decorator vouches that its own generic forward does the same as the class's."""
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


class _Kind(NamedTuple):
    """What a class's forward does with its stacks."""

    apply_gate: Callable[[Module, Tensor], Tensor]
    has_bias: bool = False
    transposed: bool = True
    dense: bool = False
    weighs_all: bool = False
    needs_training: bool = False  # Outside training, it mixes up the tokens' routing weights.


def _chunked_gate(module: Module, sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return module.act_fn(gate) * up


def _gpt_oss_gate(module: Module, sums: Tensor) -> Tensor:
    gate, up = sums[:, 0::2].clip(max=module.limit), sums[:, 1::2].clip(-module.limit, module.limit)
    return gate * (gate * module.alpha).sigmoid() * (up + 1)


# By the library, and the class whose forward it is.
_KINDS = {
    ("transformers", "Llama4TextExperts"): _Kind(_chunked_gate, dense=True),
    ("paddleformers", "MoeExperts"): _Kind(_chunked_gate),
    ("paddleformers", "GptOssExperts"): _Kind(
        _gpt_oss_gate, has_bias=True, weighs_all=True, needs_training=True
    ),
}


def _kind_of(module: Module) -> _Kind | None:
    if follows_interface(module):
        return _Kind(lambda _, sums: module._apply_gate(sums), module.has_bias, module.is_transposed)
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _KINDS.get((owner.__module__.partition(".")[0], owner.__name__))


def needs_training(module: Module) -> bool:
    """Whether these are experts that compute rightly only in that mode."""
    return bool((kind := _kind_of(module)) and kind.needs_training)


def layout_of(framework: Framework, models: Models, module: Module) -> Layout | str:
    """Or why no `FusedMoE` can stand in for the module."""
    if (kind := _kind_of(module)) is None or "forward" in vars(module):
        return f"{type(module).__name__} is not a kind of experts that is known"
    if not getattr(module, "has_gate", True):
        return "its experts have no gate"
    if obstacle := models.obstacle(module):
        return obstacle
    apply_gate, has_bias, transposed, dense, weighs_all, _ = kind
    names = WEIGHTS + BIASES * has_bias
    extra = getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False)
    if extra or module.state_dict().keys() != set(names):
        return f"it holds or does more than {', '.join(names)}"
    tensors = [getattr(module, name) for name in names]
    kinds = {(framework.dtype(tensor), framework.device(tensor)) for tensor in tensors}
    if len(kinds) > 1 or kinds.pop()[0] not in FLOAT_DTYPES or any(_is_distributed(t) for t in tensors):
        return f"its tensors are not all whole, on one device and in one of {', '.join(FLOAT_DTYPES)}"
    order = -1 if transposed else 1
    count, (hidden, intermediate) = len(module.down_proj), module.down_proj.shape[1:][::order]
    if tuple(module.gate_up_proj.shape) != (count, *(2 * intermediate, hidden)[::order]):
        return "its inputs and outputs differ in size"
    if (found := _find_gate(framework, module, partial(apply_gate, module), intermediate)) is None:
        return "its gate is none of those that FusedMoE has"
    return Layout(count, hidden, intermediate, transposed, found[0], has_bias, found[1], dense, weighs_all)


class Conversion(NamedTuple):
    """Quantizes a module of this layout. It holds no reference to it, so that it is freed once replaced."""

    layer_type: type[MoEMixin]
    layout: Layout
    config: QuantConfig
    method: str | None
    path: str

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    def check(self, module: Module) -> None:
        """Raises whatever `apply` would, but for a lack of memory."""
        framework = self.layer_type._framework
        if (device := framework.device(module.gate_up_proj)).platform == "meta":
            raise ValueError(f"{self.path} is on the meta device, so it has no values to quantize")
        projections = self.blank(module, Device("meta"))._sharded.values()
        for name, projection in zip(WEIGHTS, projections, strict=True):
            projection.check_served(self.config, device)
            if not framework.all_finite(getattr(module, name)):
                raise ValueError(f"{self.path}.{name} holds NaN or inf, so it cannot be quantized")

    def apply(self, module: Module, fitted: Mapping[str, Any] = {}) -> Module:
        """`fitted` may have the layer already, under this path."""
        if self.path in fitted:
            return fitted[self.path].train(module.training)
        layer = self.blank(module, self.layer_type._framework.device(module.gate_up_proj))
        parts = list(self.layout.parts(module))
        for expert in range(self.layout.num_experts):  # so that only one is ever staged
            for name, shard_id, tensor in parts:
                is_turned = tensor.ndim == 3 and self.layer_type._framework.transposed
                layer._load(name, tensor[expert].T if is_turned else tensor[expert], shard_id, expert)
        layer.process_weights_after_loading()
        layer.training = module.training
        return layer

    def blank(self, module: Module, device: Device) -> Module:
        options = self.layout.options(module)
        options.update(method=self.method, prefix=self.path)
        return self.layer_type(**options, quant_config=self.config, device=device)


def stacked_names(models: Models, module: Module) -> tuple[str, ...]:
    """Those of its tensors that `Unstacking` would quantize. None if it cannot."""
    twin = None if models.obstacle(module) or "forward" in vars(module) else models.unstacked(module)
    return tuple(name for name in module._parameters if twin is not None and name not in twin._parameters)


class Unstacking(NamedTuple):
    """As `Conversion`, for experts that no `FusedMoE` can stand in for. Each matrix becomes a `Linear`."""

    layer_type: type[LinearMixin]
    names: tuple[str, ...]
    config: QuantConfig
    method: str | None
    path: str

    def check(self, module: Module) -> None:
        for _, expert, name in self.places(self.layer_type._models.unstacked(module)):
            matrix, label = getattr(expert, name).weight, f"{self.path}.{name}"
            spec_for(self.layer_type._framework, matrix, self.config, label, self.method)

    def apply(self, module: Module, fitted: Mapping[str, Any] = {}) -> Module:
        """`fitted` has the weights that are made already, by their paths."""
        models, kind = self.layer_type._models, self.layer_type
        for path, expert, name in self.places(twin := models.unstacked(module)):
            if path in fitted:
                layer = kind(fitted[path])
            else:
                layer = kind.from_float(getattr(expert, name), self.config, method=self.method)
            models.replace(expert, name, layer)
        return twin

    def places(self, twin: Module) -> Iterator[tuple[str, Module, str]]:
        """Each linear's path, its expert, and its name there."""
        for (index, expert), name in product(self.layer_type._models.children(twin), self.names):
            if index.isdigit():
                yield f"{self.path}.{index}.{name}", expert, name


def _is_distributed(tensor: Tensor) -> bool:
    return tensor.is_dist() if hasattr(tensor, "is_dist") else hasattr(tensor, "placements")


def _find_gate(
    framework: Framework, module: Module, apply_gate: Callable[[Tensor], Tensor], width: int
) -> tuple[bool, Gate] | None:
    """By trying it: models spell their gates in many ways. Also says whether its inputs are interleaved."""
    rng, shape = np.random.default_rng(0), (ceil_div(_PROBES, width), 2 * width)
    values = (rng.standard_normal(shape) * 10 ** rng.uniform(-1, 4, shape)).astype(np.float32)
    found = to_array(framework, apply_gate(to_tensor(framework, values, Device("cpu"))))
    limits = [getattr(module, name, None) for name in ("limit", "swiglu_limit")]
    limits = [float(limit) for limit in limits if isinstance(limit, int | float) and limit > 0]
    for interleaved, function, limit in product((False, True), get_args(GateFunction), [*limits, inf]):
        gates, ups = (values[:, 0::2], values[:, 1::2]) if interleaved else np.split(values, 2, 1)
        sums = to_tensor(framework, np.hstack([gates, ups]), Device("cpu"))
        with workspace(framework, sums) as space:
            expected = to_array(framework, join(Gate(function, limit), space.array(sums)).tensor)
        bound = 1e-5 * (1 + abs(gates).clip(max=limit)) * (1 + abs(ups).clip(max=limit))
        if found.shape == expected.shape and (abs(found - expected) <= bound).all():
            return interleaved, Gate(function, limit)
    return None
