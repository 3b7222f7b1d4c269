"""Makes `save_pretrained` write the formats of `save_checkpoint`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import PreTrainedModel

from qlayers._checkpoints.files.commit import output_folder, save_id, staged
from qlayers._checkpoints.files.settings import with_record
from qlayers._checkpoints.save.model import gather
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device
from torch_impl.integrations.transformers.config import QLayersConfig
from torch_impl.integrations.transformers.quantizer import Quantizer
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy

_UNSUPPORTED = "state_dict", "variant", "distributed_checkpoint"
_CONFIG_KEYS = "qlayers", "quantization_config", "tie_word_embeddings"


def wrap_save_pretrained() -> None:
    """On the class, since a model cannot know when one of its parts is quantized. Others save as before."""
    plain = PreTrainedModel.save_pretrained

    @wraps(plain)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        # A model with PEFT's adapters saves only those.
        if getattr(self, "_hf_peft_config_loaded", False) or not any(map(_is_ours, self.modules())):
            return plain(self, *args, **kwargs)
        call = inspect.signature(plain).bind(self, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        for option in _UNSUPPORTED:
            if given.get(option) not in (None, False):
                raise ValueError(f"save_pretrained takes no {option} for a model with qlayers' layers")
        folder = output_folder(given["save_directory"])
        if given.get("push_to_hub"):  # The repository would be named after the staging folder.
            given["kwargs"] = {"repo_id": Path(given["save_directory"]).name, **given["kwargs"]}
        with _as_checkpoint(self, folder, given["max_shard_size"]), staged(folder) as given["save_directory"]:
            plain(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = save_pretrained


class _Contents(Quantizer):
    """`save_pretrained` asks the model's quantizer what to write."""

    def __init__(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        super().__init__(QLayersConfig(None))
        self._contents = tensors, metadata

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        return self._contents


@contextmanager
def _as_checkpoint(model: Any, folder: Path, max_shard_size: int | str) -> Iterator[None]:
    config, arrays = gather(Linear, TorchLazy(), model, folder, None)
    config, metadata = with_record(config)
    tensors = {}
    while arrays:
        name, array = arrays.popitem()
        tensors[name] = to_tensor(Linear._framework, array, Device("cpu")).reshape(array.shape)
    if split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size).is_sharded:
        metadata |= save_id()
    # The config lists layers by the model's own names, so the tensors must not get their old ones back.
    with (
        _changed(
            model,
            hf_quantizer=_Contents(tensors, metadata),
            _weight_conversions=[],
            _keys_to_ignore_on_save=None,
        ),
        _changed(model.config, **{key: config[key] for key in _CONFIG_KEYS if key in config}),
    ):
        yield


@contextmanager
def _changed(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def _is_ours(module: Any) -> bool:
    return getattr(module, "_framework", None) is Linear._framework
