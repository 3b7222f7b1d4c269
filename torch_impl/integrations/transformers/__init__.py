"""Importing this teaches transformers to load and save models with quantized layers."""

from transformers.quantizers import register_quantization_config, register_quantizer

from torch_impl.integrations.transformers.config import METHOD, QLayersConfig
from torch_impl.integrations.transformers.quantizer import Quantizer
from torch_impl.integrations.transformers.saving import wrap_save_pretrained

__all__ = ["QLayersConfig"]

register_quantization_config(METHOD)(QLayersConfig)
register_quantizer(METHOD)(Quantizer)
wrap_save_pretrained()
