"""The configs, under FastDeploy's names and with its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from paddle import nn

from paddle_impl.integrations.fastdeploy.linear import LinearMethod
from paddle_impl.integrations.fastdeploy.method import FRAMEWORK
from paddle_impl.integrations.fastdeploy.models import watch_models
from paddle_impl.integrations.fastdeploy.moe import MoEMethod
from paddle_impl.integrations.fastdeploy.patches import CHOICE
from qlayers._config.config import QuantConfig, get_config
from qlayers._fastdeploy import layers, settings
from qlayers._fastdeploy.checkpoint import QuantizedFiles, layer_path

_ALGORITHMS = {"weight_only_int8": "wint8", "weight_only_int4": "wint4"}
_METHODS: dict[str, type[LinearMethod | MoEMethod]] = {"linear": LinearMethod, "moe": MoEMethod}
_BY_CHANNEL = -1


class Config:
    _name: ClassVar[str]
    weight_only_linear_arch: int | None = None
    # FastDeploy's norm and activation layers read these three.
    quant_round_type, quant_max_bound, quant_min_bound = 1, 448, -448

    def __init__(self, is_checkpoint_bf16: bool = False) -> None:
        self.is_checkpoint_bf16 = is_checkpoint_bf16
        self._given: Mapping[str, Any] = {}
        watch_models()

    def name(self) -> str:
        """What FastDeploy's `--quantization` calls it."""
        return self._name

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """From a checkpoint's `quantization_config`, to which FastDeploy adds `is_quantized`."""
        made = cls(is_checkpoint_bf16=not config.get("is_quantized", False), **cls._options(config))
        made._given = config
        return made

    def get_quant_method(self, layer: nn.Layer) -> LinearMethod | MoEMethod | None:
        """For the current device. None for a layer that is neither linear nor MoE."""
        if (kind := layers.kind_of(layer)) is None:
            return None
        if kind not in CHOICE.kinds:
            theirs = CHOICE.their_config(
                self._name, {**self._given, "is_quantized": not self.is_checkpoint_bf16}
            )
            return theirs and theirs.get_quant_method(layer)
        stored = (
            not self.is_checkpoint_bf16
            if layers.uses_loaders(layer)
            else getattr(layer, "is_quantized", False)
        )
        # The trainer's side quantizes floats, and both sides must hold the same scheme.
        prequantized = stored and not layers.shares_memory(layer.fd_config.load_config)
        return _METHODS[kind](self, self._scheme(layer, prequantized))

    @classmethod
    def _options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def _scheme(self, layer: Any, prequantized: bool) -> QuantConfig:
        return get_config(self._name)


class WeightOnlyConfig(Config):
    """FastDeploy's `weight_only`: integer weights and float activations.

    Args:
        algo: "weight_only_int8" or "weight_only_int4".
        is_checkpoint_bf16: True for a float checkpoint, which is quantized as it loads. Default: False.
        group_size: Inputs that share a scale: 32, 64, 128, or -1 for all. Default: None, which leaves
            it to `FD_USE_MACHETE` for float linears, and is -1 otherwise.

    Example:
        >>> ql.WeightOnlyConfig("weight_only_int4", is_checkpoint_bf16=True).name()
        'weight_only'
    """

    _name = "weight_only"
    quant_round_type = quant_max_bound = quant_min_bound = 0

    def __init__(self, algo: str, is_checkpoint_bf16: bool = False, *, group_size: int | None = None) -> None:
        if algo not in _ALGORITHMS:
            raise ValueError(f"algo must be {' or '.join(map(repr, _ALGORITHMS))}, got {algo!r}")
        if group_size is not None:
            get_config(_ALGORITHMS[algo], group_size=group_size)
        super().__init__(is_checkpoint_bf16)
        self.algo, self.group_size, self.weight_only_linear_arch = algo, group_size, settings.flagged_arch()

    @classmethod
    def _options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        algo = {"algo": config.get("algo")} if cls._name == "weight_only" else {}
        return {**algo, "group_size": config.get("group_size")}

    def _scheme(self, layer: Any, prequantized: bool) -> QuantConfig:
        size = _asked_group_size(self, layer)
        if size is None:
            by_channel = layers.kind_of(layer) == "moe" or prequantized
            size = _BY_CHANNEL if by_channel else settings.linear_group_size(layer.weight_shape[0])
        return get_config(_ALGORITHMS[self.algo], group_size=size)


class WINT8Config(WeightOnlyConfig):
    """FastDeploy's `wint8`: INT8 weights and float activations.

    Args:
        is_checkpoint_bf16: True for a float checkpoint, which is quantized as it loads. Default: False.
        group_size: Inputs that share a scale: 32, 64, 128, or -1 for all. Default: None, which leaves
            it to `FD_USE_MACHETE` for float linears, and is -1 otherwise.

    Example:
        >>> ql.WINT8Config(is_checkpoint_bf16=True).name()
        'wint8'
    """

    _name = "wint8"

    def __init__(self, is_checkpoint_bf16: bool = False, *, group_size: int | None = None) -> None:
        super().__init__("weight_only_int8", is_checkpoint_bf16, group_size=group_size)


class WINT4Config(WeightOnlyConfig):
    """FastDeploy's `wint4`: INT4 weights and float activations.

    Args:
        is_checkpoint_bf16: True for a float checkpoint, which is quantized as it loads. Default: False.
        group_size: Inputs that share a scale: 32, 64, 128, or -1 for all. Default: None, which leaves
            it to `FD_USE_MACHETE` for float linears, and is -1 otherwise.

    Example:
        >>> ql.WINT4Config.from_config({"is_quantized": False, "group_size": 64}).group_size
        64
    """

    _name = "wint4"

    def __init__(self, is_checkpoint_bf16: bool = False, *, group_size: int | None = None) -> None:
        super().__init__("weight_only_int4", is_checkpoint_bf16, group_size=group_size)


class BlockWiseFP8Config(Config):
    """FastDeploy's `block_wise_fp8`: FP8 weights with a scale per block, and FP8 activations.

    Args:
        weight_block_size: Outputs and inputs that share a scale. Only the default, (128, 128), is served.
        is_checkpoint_bf16: True for a float checkpoint, which is quantized as it loads. Default: False.

    Example:
        >>> ql.BlockWiseFP8Config(is_checkpoint_bf16=True).name()
        'block_wise_fp8'
    """

    _name = "block_wise_fp8"

    def __init__(
        self, weight_block_size: Sequence[int] = (128, 128), is_checkpoint_bf16: bool = False
    ) -> None:
        _expect("weight_block_size", list(weight_block_size), [128, 128])
        super().__init__(is_checkpoint_bf16)
        self.weight_block_size = list(weight_block_size)

    @classmethod
    def _options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        _expect("activation_scheme", config.get("activation_scheme", "dynamic"), "dynamic")
        return {"weight_block_size": config.get("weight_block_size", (128, 128))}


class WFP8AFP8Config(Config):
    """FastDeploy's `wfp8afp8`: FP8 weights with a scale per output, and FP8 activations with one per token.

    Args:
        activation_scheme: Only the default, "dynamic", is served.
        weight_block_size: Only the default, (-1, 1), is served.
        is_checkpoint_bf16: True for a float checkpoint, which is quantized as it loads. Default: False.

    Example:
        >>> ql.WFP8AFP8Config(is_checkpoint_bf16=True).name()
        'wfp8afp8'
    """

    _name = "wfp8afp8"

    def __init__(
        self,
        activation_scheme: str = "dynamic",
        weight_block_size: Sequence[int] = (-1, 1),
        is_checkpoint_bf16: bool = False,
    ) -> None:
        _expect("activation_scheme", activation_scheme, "dynamic")
        _expect("weight_block_size", list(weight_block_size), [-1, 1])
        super().__init__(is_checkpoint_bf16)
        self.activation_scheme, self.weight_block_size = activation_scheme, list(weight_block_size)

    @classmethod
    def _options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"activation_scheme": config.get("activation_scheme", "dynamic")}


class TensorWiseFP8Config(Config):
    """FastDeploy's `tensor_wise_fp8`: FP8 weights and activations with one scale each.

    Args:
        is_checkpoint_bf16: Default: True. Quantized checkpoints of this name expect a Hadamard rotation
            of the input, and are refused when a layer is built.

    Example:
        >>> ql.TensorWiseFP8Config().name()
        'tensor_wise_fp8'
    """

    _name = "tensor_wise_fp8"

    def __init__(self, is_checkpoint_bf16: bool = True) -> None:
        super().__init__(is_checkpoint_bf16)

    def _scheme(self, layer: Any, prequantized: bool) -> QuantConfig:
        if prequantized:
            raise NotImplementedError(
                "FastDeploy's tensor_wise_fp8 checkpoints expect a Hadamard rotation of the input, "
                "which qlayers does not apply; use FastDeploy's own config, or a float checkpoint"
            )
        return super()._scheme(layer, prequantized)


class FloatsOnlyConfig(Config):
    """For float checkpoints. FastDeploy's quantized ones of the same name go to its own config."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        theirs = config.get("is_quantized") and CHOICE.their_config(cls._name, dict(config))
        return theirs or super().from_config(config)

    def _scheme(self, layer: Any, prequantized: bool) -> QuantConfig:
        if prequantized:
            raise NotImplementedError(
                f"qlayers' {self._name} config quantizes float checkpoints. A quantized one needs a "
                "quantization_config with a quant_method, and its safetensors files"
            )
        return self._float_scheme(layer)

    def _float_scheme(self, layer: Any) -> QuantConfig:
        return get_config(self._name)


class MXFP8Config(FloatsOnlyConfig):
    _name = "mxfp8"


class MXFP4Config(FloatsOnlyConfig):
    _name = "mxfp4"


class NVFP4Config(FloatsOnlyConfig):
    _name = "nvfp4"


class W4A8Config(FloatsOnlyConfig):
    """INT4 weights in groups, and INT8 activations with a scale per token."""

    _name, _activations = "w4a8", "int8_per_token"

    def _float_scheme(self, layer: Any) -> QuantConfig:
        size = _asked_group_size(self, layer) or 128
        return get_config("wint4", group_size=size, activations=self._activations)


class W4AFP8Config(W4A8Config):
    _name, _activations = "w4afp8", "fp8_per_token"


class CheckpointConfig(Config):
    """For the formats that `load_checkpoint` reads. Each layer takes its scheme from the files."""

    _name = "checkpoint"

    def __init__(self, model_config: Any, theirs: Any) -> None:
        """`theirs` is the config that FastDeploy would have chosen, if it knows the format."""
        super().__init__(is_checkpoint_bf16=False)
        self.weight_only_linear_arch = settings.flagged_arch() or settings.device_arch(
            FRAMEWORK.default_device()
        )
        self._theirs = theirs
        self._files: dict[str, QuantizedFiles] = {}
        is_paddle = self.files_of(model_config).checkpoint.transposed
        model_config.model_format, model_config.is_quantized = "paddle" if is_paddle else "torch", True

    def name(self) -> str:
        return self._theirs.name() if self._theirs else self._name

    def files_of(self, model_config: Any) -> QuantizedFiles:
        """A draft model shares the config, and has a folder of its own."""
        if (folder := model_config.model) not in self._files:
            self._files[folder] = QuantizedFiles(folder, self.weight_only_linear_arch)
        return self._files[folder]

    def get_quant_method(self, layer: nn.Layer) -> LinearMethod | MoEMethod | None:
        """None for a layer that the files hold as floats."""
        if (kind := layers.kind_of(layer)) is None:
            return None
        files = self.files_of(layer.fd_config.model_config)
        if (path := files.path_of(layer)) is None:
            return None
        if kind not in CHOICE.kinds:
            if method := self._theirs and self._theirs.get_quant_method(layer):
                return method
            raise NotImplementedError(f"FastDeploy cannot serve {layer_path(layer)} itself in this format")
        if not layers.uses_loaders(layer):
            raise NotImplementedError("a checkpoint in this format needs FastDeploy's default_v1 loader")
        return _METHODS[kind](self, files.scheme_at(path) if layers.is_dummy(layer) else None, path)


def _asked_group_size(config: Config, layer: Any) -> int | None:
    """The config's own, or that of the `mix_quant` which made it."""
    own = getattr(config, "group_size", config._given.get("group_size"))
    return own or getattr(getattr(layer.fd_config, "quant_config", None), "group_size", None)


def _expect(option: str, given: Any, only: Any) -> None:
    if given != only:
        raise ValueError(f"{option} must be {only!r}, got {given!r}")
