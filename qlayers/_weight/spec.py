"""What a weight is besides its tensors, and the names and shapes that follow from that."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from qlayers._config.config import QuantConfig, activation_format, get_config, weight_format
from qlayers._engines.engine import Engine
from qlayers._engines.selection import make_engine
from qlayers._framework.protocol import Device, Framework, Tensor
from qlayers._packing.columns import stored_shape
from shared_kernels.backend import Matrix
from shared_kernels.formats import WHOLE, Format, QuantTensors, TensorSpec, unquantized_format

INVARIANT_MARK = "invariant"  # ends the form of a batch-invariant weight
G_IDX = "weight_g_idx"  # for act-order: each column's group
# Every name that a weight's tensors can have in a state dict.
NAMES = (
    "weight",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_outer_scale",
    "input_scale",
    G_IDX,
)
State = Mapping[str, Tensor]


class ScaleLayout(NamedTuple):
    """How the scales of a shard lie, which can differ from how its config's do."""

    block: tuple[int, int]
    outer_by_row: bool
    offset: int  # columns of the first block that belong to other ranks
    span: int  # columns that the scales cover: with act-order, the whole layer's


class WeightSpec(NamedTuple):
    """All there is to a weight besides its tensors."""

    framework: Framework
    config: QuantConfig | None
    n: int
    k: int
    dtype: str  # of the float weight that it came from
    forced: str | None = None  # the method that the user asked for
    scale_layout: ScaleLayout | None = None  # None: as the config says
    layer: str = "linear"  # "mot" and "moe" choose a method that can map rows to experts
    experts: int = 0  # how many such matrices a MoE layer stacks
    gated: bool = False  # whether its rows are a gate's and then an up's
    has_bias: bool = False  # whether the stack holds the experts' biases
    invariant: bool = False  # whether it was made batch-invariant, which a pickle does not keep

    @classmethod
    def from_plain(cls, framework: Framework, config: Any, *fields: Any) -> "WeightSpec":
        spec = cls(framework, get_config(config), *fields)
        layout = spec.scale_layout
        return spec._replace(scale_layout=layout and ScaleLayout(tuple(layout[0]), *layout[1:]))  # type: ignore[arg-type]

    def to_plain(self) -> list[Any]:
        """The fields between `framework` and `invariant`, in built-in types alone."""
        layout = self.scale_layout and tuple(self.scale_layout)
        return [*self._replace(config=self.config and self.config.to_dict(), scale_layout=layout)[1:-1]]  # type: ignore[arg-type]

    def traced_text(self, engine: Engine, scale_dtype: str, tensors: list[str]) -> str:
        """A weight's form, which `qlayers._weight.traced` explains and reads."""
        # The resident layout depends on the method.
        config, *fields = self._replace(forced=engine.method.name).to_plain()
        if config and config["input_scale"] is not None:
            config["input_scale"] = 1.0  # Its value is among the tensors.
        text = json.dumps([scale_dtype, tensors, config, *fields], separators=(",", ":"))
        return text + INVARIANT_MARK * self.invariant

    @property
    def offset(self) -> int:
        return self.scale_layout.offset if self.scale_layout else 0

    @property
    def span(self) -> int:
        return self.scale_layout.span if self.scale_layout else self.k

    def format(self, scale_dtype: str) -> Format:
        """Of the state dict."""
        assert self.config
        format = weight_format(self.config, scale_dtype)
        if self.scale_layout is None:
            return format
        return replace(format, block=self.scale_layout.block, outer_by_row=self.scale_layout.outer_by_row)

    def state_specs(self, scale_dtype: str, act_order: bool = False) -> dict[str, TensorSpec]:
        """The tensors of one matrix in a state dict."""
        if self.config is None:
            shape = (self.k, self.n) if self.framework.transposed else (self.n, self.k)
            return {"weight": TensorSpec(shape, self.dtype)}
        format = self.format(scale_dtype)
        codes = format.tensor_specs(self.n, self.k).codes
        specs = self.by_name(format.tensor_specs(self.n, self.span)._replace(codes=codes))
        if self.config.input_scale is not None:
            specs["input_scale"] = TensorSpec((1,), "float32")
        if act_order:
            specs[G_IDX] = TensorSpec((self.k,), "int32")
        return specs

    def engine(self, device: Device, scale_dtype: str, act_order: bool = False) -> Engine:
        """For the matrix as it is stored, which a column map makes wider. Raises if no method serves it."""
        format, width = self.format(scale_dtype) if self.config else unquantized_format(self.dtype), self.k
        if act_order or self.offset:
            group, width = stored_shape(self.k, format.block[1], self.offset, self.span)
            format = replace(format, block=(format.block[0], group))
        activations = activation_format(self.config) if self.config else None
        matrix = Matrix(format, self.n, width, activations, self.gated, self.invariant)
        return make_engine(self.framework, device, matrix, self.config, self.forced, self.layer)

    def tensor_names(self) -> QuantTensors[str]:
        return QuantTensors(
            "weight", self.config._scheme.scale_name if self.config else NAMES[1], *NAMES[3:5]
        )

    def by_name(self, tensors: QuantTensors[Any]) -> dict[str, Any]:
        named = zip(self.tensor_names().present(), tensors, strict=True)
        return {name: tensor for name, tensor in named if tensor is not None}


def check_act_order(config: QuantConfig | None, name: str) -> None:
    if not config or not config._scheme.is_affine or config.group_size == WHOLE:
        given = f"{config.name} with group_size={config.group_size}" if config else "an unquantized layer"
        raise ValueError(f"{name} needs wint4 or wint8 with groups, not {given}")
