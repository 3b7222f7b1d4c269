"""Importing this teaches diffusers to save and load models with quantized layers."""

from torch_impl.integrations.diffusers.files import wrap_saving_and_loading

wrap_saving_and_loading()
