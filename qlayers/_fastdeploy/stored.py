"""Turns the tensors that FastDeploy reads from a checkpoint into what our layers' loaders take."""

from collections.abc import Sequence
from typing import NamedTuple

from qlayers._config.config import QuantConfig, weight_format
from qlayers._fastdeploy.settings import stored_arch
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor, check_tensor
from qlayers._packing.fields import to_plain
from qlayers._packing.paddle_layouts import unpack_weight_only
from shared_kernels.formats import FLOAT_DTYPES, WHOLE

_HOST = Device("cpu")


class Stored(NamedTuple):
    """How a checkpoint holds one matrix."""

    framework: Framework
    config: QuantConfig
    outputs_first: bool  # `[N, K]`, as in torch's format. The weight-only layout is the same in both
    arch: int | None
    device: Device

    @property
    def scale_name(self) -> str:
        return self.config._scheme.scale_name

    @property
    def names(self) -> dict[str, str]:
        """Our name for each of a quantized checkpoint's. Only some of FastDeploy's models rename them."""
        scales = dict.fromkeys(["weight_scale", self.scale_name], self.scale_name)
        return {"weight": "weight", "quant_weight": "weight", **scales}

    def floats(self, tensor: Tensor, label: str) -> Tensor:
        _check_matrix(self.framework, tensor, label, FLOAT_DTYPES)
        return tensor.detach().T if self.outputs_first == self.framework.transposed else tensor

    def codes(self, tensor: Tensor, label: str) -> Tensor:
        framework, element = self.framework, weight_format(self.config, "float32").element
        if self.config._scheme.is_affine:
            _check_matrix(framework, tensor, label, ["int8"])
            arch = stored_arch(self.arch, self.device)
            # Unpacked before it is cut: a slice of Paddle's layout is no slice of the matrix.
            codes = unpack_weight_only(to_array(framework, tensor), element.bits, arch)
            return to_tensor(framework, to_plain(codes, element.bits), _HOST)
        _check_matrix(framework, tensor, label, [element.storage, "int8"])  # Paddle's files keep FP8 as int8
        octets = framework.reinterpret(tensor, "uint8")
        return framework.reinterpret(octets if self.outputs_first else octets.T, element.storage)

    def scales(self, tensor: Tensor, label: str) -> Tensor:
        check_tensor(self.framework, tensor, label, FLOAT_DTYPES)
        values = to_array(self.framework, tensor)
        if self.config.group_size == WHOLE and max(values.shape, default=1) == values.size:
            values = values.reshape(-1)
        elif self.config._scheme.is_affine or not self.outputs_first:
            values = values.T
        return to_tensor(self.framework, values, _HOST)

    def tensor(self, name: str, tensor: Tensor, label: str) -> Tensor:
        return self.codes(tensor, label) if name == "weight" else self.scales(tensor, label)


def _check_matrix(framework: Framework, tensor: Tensor, label: str, dtypes: Sequence[str]) -> None:
    check_tensor(framework, tensor, label, dtypes)
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise ValueError(f"{label} must be a matrix with no empty side, got shape {list(tensor.shape)}")
