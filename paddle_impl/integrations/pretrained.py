"""Builds a published model with PaddleFormers, and fills it."""

from typing import TYPE_CHECKING, Any

import paddle

if TYPE_CHECKING:
    from qlayers._api.pretrained import Pretrained


def load_pretrained(source: "Pretrained") -> paddle.nn.Layer:
    from paddleformers import transformers

    device = source.options.pop("device_map", None)
    if isinstance(device, dict) or device == "auto":
        raise ValueError(f'in Paddle, device_map is one device, such as "gpu:0"; got {device!r}')
    dtype = str(source.pop_dtype()).removeprefix("paddle.")
    config = transformers.AutoConfig.from_pretrained(str(source.folder), **source.options)
    kind: Any = source.model_class or transformers.AutoModelForCausalLM
    with paddle.LazyGuard():
        model = kind.from_config(config, dtype=dtype)
    source.fill(model, device)
    model.eval()
    return model
