"""Puts our configs in the place of FastDeploy's."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal

from paddle_impl.integrations.fastdeploy import configs
from paddle_impl.integrations.fastdeploy.models import watch_models
from paddle_impl.integrations.fastdeploy.patches import CHOICE, wrap_everywhere, wrap_if_there
from qlayers._fastdeploy import settings

_PACKAGE, _LOOKUP = "fastdeploy.model_executor.layers.quantization", "get_quantization_config"
_USUAL = (
    configs.WeightOnlyConfig,
    configs.WINT8Config,
    configs.WINT4Config,
    configs.BlockWiseFP8Config,
    configs.WFP8AFP8Config,
    configs.MXFP8Config,
    configs.MXFP4Config,
    configs.NVFP4Config,
    configs.W4A8Config,
    configs.CheckpointConfig,
)
# FastDeploy has kernels of its own for these, over weights that it rotates.
_ON_REQUEST = configs.TensorWiseFP8Config, configs.W4AFP8Config
_CONFIGS = {config._name: config for config in (*_USUAL, *_ON_REQUEST)}


def register_fastdeploy(
    names: str | Iterable[str] | None = None, *, layers: Literal["all", "linears", "experts"] | None = None
) -> None:
    """From now on, FastDeploy in this process uses qlayers for these quantization names and no others.

    Call it before FastDeploy parses its config. A server does so in each process with `FD_PLUGINS=qlayers`.

    Args:
        names: Values of FastDeploy's `--quantization`, and "checkpoint" for the quantized formats that
            `load_checkpoint` reads. `[]` gives them all back. Default: None, which is all that qlayers
            has but "tensor_wise_fp8" and "w4afp8".
        layers: "linears" or "experts" leaves the other kind to FastDeploy's own config of the same name.
            Default: None, which is the value of `QLAYERS_FASTDEPLOY_LAYERS`, or else "all".

    Example:
        >>> ql.register_fastdeploy(["wint4", "wint8"], layers="experts")  # doctest: +SKIP
    """
    if names is None:
        names = [config._name for config in _USUAL]
    chosen, kinds = (names,) if isinstance(names, str) else tuple(names), settings.chosen_kinds(layers)
    if unknown := [name for name in chosen if name not in _CONFIGS]:
        raise ValueError(f"qlayers has no FastDeploy config {unknown[0]!r}; it has {', '.join(_CONFIGS)}")
    try:
        CHOICE.look_up_theirs = wrap_everywhere(import_module(_PACKAGE), _LOOKUP, _look_up)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"register_fastdeploy needs PaddlePaddle's FastDeploy 2, with {_PACKAGE}.{_LOOKUP}: {error}"
        ) from error
    CHOICE.names, CHOICE.kinds = chosen, kinds
    wrap_if_there("layers.quantization", "parse_quant_config", _parse)
    wrap_if_there("utils", "v1_loader_support", _allows_v1_loader)


def plugin() -> None:
    """The entry point. It checks `FD_PLUGINS` itself, so that installing qlayers never changes FastDeploy."""
    if settings.is_chosen_plugin("qlayers"):
        register_fastdeploy()


def _look_up(original: Callable[[str], Any], quantization: str) -> Any:
    return _CONFIGS[quantization] if quantization in CHOICE.names else original(quantization)


def _parse(original: Callable[..., Any], args: Any, model: Any, *others: Any, **options: Any) -> Any:
    """Chooses the config by the checkpoint's tensors, where FastDeploy goes by labels alone."""
    if not CHOICE.names:
        return original(args, model, *others, **options)
    watch_models()
    holds = settings.checkpoint_kind(args, model)
    if holds == "foreign" and configs.CheckpointConfig._name in CHOICE.names:
        theirs = None
        with suppress(ValueError, KeyError):
            theirs = original(args, copy.copy(model), *others, **options)
        return configs.CheckpointConfig(model, theirs)
    config = None
    if holds == "floats":
        config = original(*settings.labelled_as_floats(args, model), *others, **options)
    if _is_ours(config):
        config.is_checkpoint_bf16 = not args.dynamic_load_weight  # type: ignore[union-attr]
    else:
        config = original(args, model, *others, **options)
    if _is_ours(config) and not isinstance(config, configs.Config):  # `mix_quant` drops this option.
        config.group_size = settings.asked_options(args, model).get("group_size")  # type: ignore[union-attr]
    return config


def _is_ours(config: Any) -> bool:
    mixed = (getattr(config, f"{kind}_quant_type", None) for kind in ("dense", "moe", "image_moe"))
    return isinstance(config, configs.Config) or any(name in CHOICE.names for name in mixed)


def _allows_v1_loader(original: Callable[[Any], bool], fd_config: Any) -> bool:
    """FastDeploy keeps `w4a8` from the loader that quantizes floats, as its own method cannot."""
    config = fd_config.quant_config
    if _is_ours(config) and config.is_checkpoint_bf16 and configs.W4A8Config._name in CHOICE.names:
        fd_config = copy.copy(fd_config)
        fd_config.quant_config = None
    return original(fd_config)
