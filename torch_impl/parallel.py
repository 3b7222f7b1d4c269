"""The tensor-parallel layers as Torch classes."""

from typing import Any

from qlayers._layers import parallel as layers
from torch_impl.collectives import TorchCollectives
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy
from torch_impl.modes import finish_loading


class _Parallel(layers.ParallelMixin, Linear):
    _collectives, _lazy = TorchCollectives(), TorchLazy()

    def _finish_loading(self) -> None:
        finish_loading(super()._finish_loading)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._finish_if_whole()


class ReplicatedLinear(layers.ReplicatedMixin, _Parallel):
    """Every rank holds the whole weight."""


class ColumnParallelLinear(layers.ColumnMixin, _Parallel):
    """Each rank computes some of the outputs."""


class MergedColumnParallelLinear(layers.MergedColumnMixin, ColumnParallelLinear):
    """Several column-parallel layers over one input, such as gate and up, in one product."""


class QKVParallelLinear(layers.QKVMixin, ColumnParallelLinear):
    """Attention's three projections in one product. Each rank computes some of the heads."""


class RowParallelLinear(layers.RowMixin, _Parallel):
    """Each rank takes some of the inputs, and the ranks' results are summed."""
