"""Builds a published model with PaddleFormers, and fills it."""

import sys
from typing import TYPE_CHECKING, Any

import paddle

if TYPE_CHECKING:
    from qlayers._api.pretrained import Pretrained

# These say how the files are stored, or how PaddleFormers' own loader is to read them.
_NOT_FOR_THE_MODEL = {"quantization_config", "qlayers", "init_args", "torch_dtype"}
_NOT_FOR_THE_MODEL |= {"convert_from_hf", "low_cpu_mem_usage", "load_checkpoint_format"}


def load_pretrained(source: "Pretrained") -> paddle.nn.Layer:
    from paddleformers.generation import GenerationConfig
    from paddleformers.transformers import AutoModelForCausalLM
    from paddleformers.transformers.auto.configuration import CONFIG_MAPPING

    device = source.options.pop("device_map", None)
    if isinstance(device, dict) or device == "auto":
        raise ValueError(f'in Paddle, device_map is one device, such as "gpu:0"; got {device!r}')
    if (model_type := source.settings.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(f"PaddleFormers has no model of the type {model_type!r}, which {source.name} is")
    dtype = str(source.pop_dtype()).removeprefix("paddle.")
    settings = {key: value for key, value in source.settings.items() if key not in _NOT_FOR_THE_MODEL}
    options = {key: value for key, value in source.options.items() if key not in _NOT_FOR_THE_MODEL}
    config, unknown = CONFIG_MAPPING[model_type].from_dict(
        settings | {"dtype": dtype}, return_unused_kwargs=True, **options
    )
    if unknown:
        raise TypeError(f"{type(config).__name__} has no option {next(iter(unknown))!r}")
    if str(device or paddle.get_device()) == "cpu":
        config.fuse_rms_norm = False  # which has no kernel there
    with paddle.LazyGuard():
        model = _plain_class(source.model_class or AutoModelForCausalLM, config).from_config(config)
    source.fill(model, device)
    if model.can_generate() and (source.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(str(source.folder))
    model.eval()
    source.finish(model)
    return model


def _plain_class(kind: Any, config: Any) -> Any:
    """Some classes build PaddleFleet's layers. Most of those have a twin that builds Paddle's."""
    if hasattr(kind, "_get_model_class_from_config"):
        kind = kind._get_model_class_from_config(None, None, config)
    if not getattr(kind, "is_fleet", False):
        return kind
    if twin := getattr(sys.modules[kind.__module__], f"{kind.__name__}Deprecated", None):
        return twin
    raise NotImplementedError(
        f"{kind.__name__} is built of PaddleFleet's layers, which qlayers does not convert"
    )
