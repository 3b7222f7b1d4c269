"""Importing this wraps PaddleFormers' methods. They treat a model with no layer of ours as before."""

from paddleformers.peft import LoRAModel
from paddleformers.transformers.model_utils import PretrainedModel

from paddle_impl.integrations.paddleformers.lora import add_adapter
from paddle_impl.integrations.paddleformers.saving import save_pretrained
from paddle_impl.integrations.wrapping import wrap

wrap(LoRAModel, "_find_and_replace_module", add_adapter)
wrap(PretrainedModel, "save_pretrained", save_pretrained)
