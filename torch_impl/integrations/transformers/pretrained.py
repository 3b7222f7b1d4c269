"""transformers' part of `ql.from_pretrained`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from qlayers._api.pretrained import Pretrained
from torch_impl.integrations.transformers.config import QLayersConfig
from torch_impl.integrations.transformers.names import TransformersNames

_GENERATING = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"
_GENERATORS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
_FOR_ITS_LOADER = "use_safetensors", "weights_only"  # We read safetensors alone.


def load(source: Pretrained, dtype: torch.dtype, device: torch.device) -> nn.Module:
    kind, choices = source.model_class or _class_of(source), source.choices
    if not source.is_quantized:
        request = QLayersConfig(
            choices.config, choices.skip, overrides=choices.overrides, method=choices.method
        )
        # transformers needs accelerate for any device map.
        options = source.options | ({} if device.type == "cpu" else {"device_map": device})
        options |= {"quantization_config": request} if choices.quantizes else {}
        model = kind.from_pretrained(source.name, dtype=dtype, **source.hub, **options)
        if choices.quantizes:  # With its marks, transformers refuses the casts that our layers allow.
            model.hf_quantizer.remove_quantization_config(model)
        return model

    generation = source.options.pop("generation_config", None)
    model = _without_memory(source, kind, dtype)
    source.fill(model, device)
    if model.can_generate():
        model.generation_config = generation or _generation_config(source)
    return model


def sources_of_linears(folder: Path, stored: Iterable[str]) -> dict[str, str | None]:
    """For each linear of the folder's model, which of these stored layers it loads from, if any."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])._from_config(config)
    return TransformersNames(model).sources(stored)


def _generation_config(source: Pretrained) -> Any:
    """Older models keep it in `config.json`."""
    if (source.folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(source.folder)
    return transformers.GenerationConfig.from_model_config(dict(source.settings))


def _class_of(source: Pretrained) -> Any:
    """The one that saved the model. For code that comes with it, the Auto class that leads there."""
    names = source.settings.get("architectures") or []
    remote = source.settings.get("auto_map", {}).items()
    autos = [auto for auto, path in remote if str(path).rpartition(".")[2] in names]
    for name in autos + names if source.options.get("trust_remote_code") else names + autos:
        if isinstance(kind := getattr(transformers, name, None), type):
            return kind
    # Classes get renamed, and some tools leave theirs out. An encoder's config would not show its head.
    kind = source.settings.get("model_type")
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if all(name.endswith(_GENERATING) for name in names) and (names or not is_encoder):
        for table in _GENERATORS:
            if kind in table:
                return getattr(transformers, table[kind])
    raise ValueError(f"{source.folder} names no class that transformers has, but {names}; give a model_class")


def _without_memory(source: Pretrained, kind: Any, dtype: torch.dtype) -> Any:
    trust = {key: source.options.pop(key) for key in ["trust_remote_code"] if key in source.options}
    config, options = transformers.AutoConfig.from_pretrained(
        source.name, return_unused_kwargs=True, **source.hub, **trust, **source.options
    )
    for part in (config, config.get_text_config()):  # The layers know their schemes from now on.
        for key in ("quantization_config", "compression_config", "qlayers"):
            vars(part).pop(key, None)
    options = {key: value for key, value in options.items() if key in source.options.keys() - _FOR_ITS_LOADER}
    with torch.device("meta"):
        if hasattr(kind, "_from_config"):
            model = kind._from_config(config, dtype=dtype, **options)
        else:
            model = kind.from_config(config, dtype=dtype, **trust, **options)
    for pattern, wider in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(wider)
    return model
