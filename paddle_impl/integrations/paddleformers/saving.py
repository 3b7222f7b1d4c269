"""Importing this makes `save_pretrained` write a model with our layers as `save_checkpoint` does."""

import inspect
from collections.abc import Callable
from typing import Any

from paddleformers.transformers.model_utils import PretrainedModel, get_parameter_dtype
from paddleformers.transformers.utils import convert_file_size_to_int

from paddle_impl.integrations.wrapping import wrap
from paddle_impl.layers import Frozen, Linear
from paddle_impl.lazy import PaddleLazy
from qlayers._checkpoints.files.commit import output_folder, staged, write_checkpoint
from qlayers._checkpoints.files.tensors import spec_of
from qlayers._checkpoints.save.model import check_keeps_floats, gather

# PaddleFormers would take 8-bit codes for floats. Its config must still open, as FastDeploy reads it. So an
# attribute that its layers read, and FastDeploy sets, is renamed to this advice. Others ignore the key.
_ADVICE = "loader for weights that qlayers quantized; use qlayers.paddle.from_pretrained"
_REFUSAL = {"init_args": [{"attribute_map": {"tensor_model_parallel_size": _ADVICE}}]}


def save_pretrained(original: Callable[..., None], model: Any, *arguments: Any, **options: Any) -> None:
    if not any(isinstance(layer, Frozen) for layer in model.sublayers()):
        return original(model, *arguments, **options)
    call = inspect.signature(original).bind(model, *arguments, **options)
    call.apply_defaults()
    given = call.arguments
    if any(hasattr(layer, "lora_A") for layer in model.sublayers()):
        raise ValueError("no loader would take this model's adapters; use its LoRAModel's save_pretrained")
    for option in ("state_dict", "variant"):
        if given.get(option) is not None:
            raise ValueError(f"save_pretrained takes no {option} for a model with qlayers' layers")
    if not given.get("is_main_process", True):
        return None
    folder = output_folder(given["save_dir"])
    model.config.dtype = str(get_parameter_dtype(model)).removeprefix("paddle.")
    config, arrays = gather(Linear, PaddleLazy(), model, folder, None)
    check_keeps_floats(folder, config)
    if "quantization_config" in config:
        config |= _REFUSAL
    with staged(folder) as staging:
        specs = {name: spec_of(name, array) for name, array in arrays.items()}
        shard_bytes = convert_file_size_to_int(given["max_shard_size"])
        write_checkpoint(staging, config, specs, arrays.items(), shard_bytes)
        if model.can_generate():
            model.generation_config.save_pretrained(str(staging))


wrap(PretrainedModel, "save_pretrained", save_pretrained)
