"""A `FusedMoE` as the linears to save: one for each matrix of each expert."""

from collections.abc import Iterable, Iterator, Mapping

from qlayers._checkpoints.formats.expert_origins import DOWN, GATE_UP
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.save.parts import Arrays, split_rows
from qlayers._framework.host import to_array
from qlayers._framework.protocol import Models, Module
from qlayers._layers.moe.layer import MoEMixin
from qlayers._weight.spec import WeightSpec


def check_whole(path: str, layer: MoEMixin) -> None:
    if layer.tp_size > 1 or len(set(layer._local_experts())) < layer.num_experts:
        raise ValueError(
            f"{path} holds one rank's share of the experts, and a checkpoint holds them all. "
            "Save from a model built with tp_size=1 and ep_size=1: its checkpoint loads at any size"
        )
    try:
        layer.process_weights_after_loading()
    except RuntimeError as error:
        raise ValueError(f"{path} cannot be saved: {error}") from None


def split(path: str, layer: MoEMixin, mixtral: bool) -> Iterator[tuple[str, WeightSpec, Arrays]]:
    """Each with its path. The arrays have the bias too, and floats as [N, K]."""
    framework, experts = layer._framework, layer._local_experts()
    for projection, names in zip(layer._projections.values(), (GATE_UP, DOWN), strict=True):
        spec = projection.spec
        for expert in range(layer.num_experts):
            state = {
                name: to_array(framework, t) for name, t in projection.read(experts.index(expert)).items()
            }
            if framework.transposed and not spec.config:
                state["weight"] = state["weight"].T
            ways = [[f"{path}.{expert}.{name}" for name in way] for way in names[int(mixtral) :]]
            for part, band in split_rows(path, spec, projection.shard, ways, state).items():
                yield part, spec, band


def transformers_misreads(
    models: Models, model: Module, mixtures: Iterable[MoEMixin], layers: Mapping[str, Layer]
) -> bool:
    """Experts in compressed-tensors' format. It has one scheme for all, and initializes what it misses."""
    if not (quantized := [mixture for mixture in mixtures if mixture.quant_config]):
        return False
    config, *others = {layer.config for layer in layers.values()}
    plain = config.name in ("wint4", "wint8") and config.symmetric and not config.activations
    unfit = bool(others) or not plain or any(mixture.has_bias for mixture in quantized)
    return unfit or models.reads_only_stacked_experts(model)
