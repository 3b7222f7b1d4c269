"""PaddleFormers: its fused layers in files, `from_pretrained`, `save_pretrained` and `LoRAModel`."""
