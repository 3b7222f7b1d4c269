"""Puts our configs in the place of FastDeploy's, which has no hook for that."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from paddle_impl.integrations.fastdeploy import configs
from qlayers._fastdeploy.settings import is_chosen_plugin

_PACKAGE, _LOOKUP = "fastdeploy.model_executor.layers.quantization", "get_quantization_config"
_USUAL = (
    configs.WeightOnlyConfig,
    configs.WINT8Config,
    configs.WINT4Config,
    configs.BlockWiseFP8Config,
    configs.WFP8AFP8Config,
)
# The last is taken only on request, as it cannot load FastDeploy's checkpoints of that name.
_CONFIGS = {config._name: config for config in (*_USUAL, configs.TensorWiseFP8Config)}


def register_fastdeploy(names: str | Iterable[str] | None = None) -> None:
    """From now on, FastDeploy in this process uses qlayers for these quantization names and no others.

    Call it before FastDeploy parses its config. A server does so in each process with `FD_PLUGINS=qlayers`.

    Args:
        names: Values of FastDeploy's `--quantization`. `[]` gives them all back. Default: None, which is
            all that qlayers has but "tensor_wise_fp8".

    Example:
        >>> ql.register_fastdeploy(["wint4", "wint8"])  # doctest: +SKIP
    """
    if names is None:
        names = [config._name for config in _USUAL]
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in _CONFIGS]:
        raise ValueError(f"qlayers has no FastDeploy config {unknown[0]!r}; it has {', '.join(_CONFIGS)}")
    try:
        current = getattr(import_module(_PACKAGE), _LOOKUP)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"register_fastdeploy needs PaddlePaddle's FastDeploy 2, with {_PACKAGE}.{_LOOKUP}: {error}"
        ) from error
    original = getattr(current, "qlayers_replaces", current)

    def look_up(quantization: str) -> Any:
        return _CONFIGS[quantization] if quantization in chosen else original(quantization)

    look_up.qlayers_replaces = original  # type: ignore[attr-defined]
    # Modules such as mix_quant have imported the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("fastdeploy.") and getattr(module, "__dict__", {}).get(_LOOKUP) is current:
            setattr(module, _LOOKUP, look_up)


def plugin() -> None:
    """The entry point. It checks `FD_PLUGINS` itself, so that installing qlayers never changes FastDeploy."""
    if is_chosen_plugin("qlayers"):
        register_fastdeploy()
