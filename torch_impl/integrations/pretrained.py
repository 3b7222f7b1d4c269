"""Builds a published model with transformers or diffusers, fills it, and spreads it over devices."""

import atexit
import os
import shutil
import tempfile
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torch_impl.weight import WeightTensor

if TYPE_CHECKING:
    from qlayers._api.pretrained import Pretrained

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"


def load_pretrained(source: "Pretrained") -> nn.Module:
    library = "diffusers" if "_class_name" in source.settings else "transformers"
    device_map, memory, folder = (
        source.options.pop(k, None) for k in ("device_map", "max_memory", "offload_folder")
    )
    source.options.pop("low_cpu_mem_usage", None)  # It always is.
    if isinstance(device_map, dict) and set(device_map) == {""} and device_map[""] != "disk":
        device_map = device_map[""]
    is_spread = isinstance(device_map, dict) or device_map in _STRATEGIES
    # Only the loaded model has its true sizes, so a map is worked out last.
    device = torch.device(
        "cpu" if is_spread else torch.get_default_device() if device_map is None else device_map
    )
    dtype = source.pop_dtype()
    dtype = getattr(torch, dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    model = import_module(f"torch_impl.integrations.{library}.pretrained").load(source, dtype, device).eval()
    source.finish(model)
    return _spread(model, device_map, memory, folder) if is_spread else model


def _spread(model: Any, device_map: Any, memory: Any, offload_folder: Any) -> nn.Module:
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import CustomDtype, get_balanced_memory

    if isinstance(device_map, str):
        weights = {name: p for name, p in model.named_parameters() if isinstance(p, WeightTensor)}
        # accelerate counts by dtypes alone.
        sizes = {
            name: CustomDtype.INT4 if w.element_size() < 0.7 else torch.int8 for name, w in weights.items()
        }
        options = {"no_split_module_classes": list(model._no_split_modules or ()), "special_dtypes": sizes}
        if device_map != "sequential":
            memory = get_balanced_memory(model, memory, low_zero=device_map == "balanced_low_0", **options)
        device_map = infer_auto_device_map(model, memory, **options)
    if offload_folder is not None:  # accelerate would take files that it finds there for this model's.
        os.makedirs(offload_folder, exist_ok=True)
        offload_folder = tempfile.mkdtemp(dir=offload_folder)
        atexit.register(shutil.rmtree, offload_folder, ignore_errors=True)
    skipped = getattr(model, "_skip_keys_device_placement", None)
    return dispatch_model(model, device_map, offload_dir=offload_folder, skip_keys=skipped)
