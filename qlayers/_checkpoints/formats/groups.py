"""The options that GPTQ, AWQ and auto-round have in common."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.stored import StoredLinear
from shared_kernels.formats import WHOLE


class GroupOptions:
    """What GPTQ, AWQ and auto-round say of their groups, for the whole model and for single layers.

    Each writer has its own way to match patterns to layers. None is followed, as a layer's shapes tell its
    bits and its groups. Single layers' options are only checked for what shapes would not show.
    """

    def __init__(self, settings: Settings) -> None:
        sizes = "group_size", "q_group_size", "groupsize"
        self._size = settings.size(*sizes)
        overrides = [*settings.sections("dynamic").values(), *settings.sections("extra_config").values()]
        self._sizes = {self._size, *(section.size(*sizes) for section in overrides if section.has(*sizes))}
        for section in (settings, *overrides):
            section.forbid("is_marlin_format", "adapter", "rotation", "rotation_config", "spinquant_config")
            section.choice("act_bits", among=(16, 32), default=16)
            if section.get("bits", default=None) not in (16, 32):
                section.choice("data_type", among=("int", "int_sym", "int_asym"), default="int")
        for section in overrides:
            section.forbid("format", "checkpoint_format", "version", "packing_format")

    def group_size(self, layer: StoredLinear) -> int:
        """A size that the config names, if it gives the layer's number of groups, or else an exact one."""
        k, shape = layer.columns.size, layer.shape("scales")
        if not shape or len(shape) != 2 or shape[1] != layer.rows.size or not shape[0]:
            return self._size  # Reading the scales will say what is wrong.
        fitting = [size for size in self._sizes if Axis.whole(k).per(size).size == shape[0]]
        if shape[0] == 1:
            return self._size if self._size in fitting else WHOLE
        if fitting[1:]:
            raise layer.error("scales", f"fits groups of {' and of '.join(map(str, sorted(fitting)))} alike")
        exact = k % shape[0] == 0 and (k // shape[0]).bit_count() == 1
        return fitting[0] if fitting else k // shape[0] if exact else self._size
