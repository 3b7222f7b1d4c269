"""`from_pretrained`: all of it but building the model, which takes one of the framework's libraries."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qlayers._calibration.calibrate import calibrate
from qlayers._calibration.calls import listed
from qlayers._calibration.text import SELF, read_text, text_batches
from qlayers._checkpoints.checkpoint import quantized_paths
from qlayers._checkpoints.files.folder import brief_errors, find_folder, read_config
from qlayers._checkpoints.files.settings import declared_settings
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._framework.protocol import Module
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.quantize import Choices, head_patterns, quantize_model
from shared_kernels.formats import FLOAT_DTYPES

_HUB_OPTIONS = "revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download"


@dataclass
class Pretrained:
    """A published model, and what was asked of it."""

    name: str
    hub: dict[str, Any]  # the options that say where its files are
    folder: Path
    settings: dict[str, Any]  # its config.json
    is_quantized: bool
    choices: Choices  # how its float weights are to be quantized
    model_class: Any
    options: dict[str, Any]  # for the library
    fill: Callable[[Module, Any], object]  # loads the files into a model without memory, on a device
    finish: Callable[[Module], object] = lambda model: None  # once it is loaded, and on one device

    def pop_dtype(self) -> Any:
        """The one that was asked for, or else the one that the model was saved in."""
        asked = [self.options.pop(key, None) for key in ("dtype", "torch_dtype")]
        stated = [self.settings.get(key) for key in ("dtype", "torch_dtype")]
        if dtype := next((dtype for dtype in (*asked, *stated) if dtype not in (None, "auto")), None):
            return dtype
        sizes: Counter[str] = Counter()
        with suppress(FileNotFoundError):  # transformers also reads float weights from other files.
            for name, entry in Tensors(self.folder).entries.items():
                sizes[entry.dtype] += 0 if "scale" in name else entry.nbytes
        return max(reversed(FLOAT_DTYPES), key=sizes.__getitem__)


@brief_errors()
def find_pretrained(
    name: str | os.PathLike[str],
    choices: Choices,
    model_class: Any,
    options: dict[str, Any],
    load: Callable[[Module, Path, Any], object],
) -> Pretrained:
    hub = {key: value for key in _HUB_OPTIONS if (value := options.pop(key, None)) is not None}
    folder = find_folder(name, **hub)
    if not (settings := read_config(folder)):
        is_pipeline = (folder / "model_index.json").exists()
        advice = '; name a model of this pipeline, as in subfolder="transformer"' if is_pipeline else ""
        raise FileNotFoundError(f"{folder} has no config.json{advice}")
    if "quantization_config" in options:
        raise TypeError("from_pretrained takes the scheme as its second argument, not as quantization_config")
    if options.pop("output_loading_info", False):
        raise TypeError("from_pretrained returns the model alone, and takes no output_loading_info")
    is_quantized = declared_settings(folder, settings) is not None or _holds_codes(folder)
    if is_quantized and (choices.quantizes or choices.rules):
        raise ValueError(f"{name} is already quantized, and is never quantized again; give no config or skip")

    def fill(model: Module, device: Any) -> None:
        load(model, folder, device)

    source = os.path.expanduser(name)
    return Pretrained(source, hub, folder, settings, is_quantized, choices, model_class, options, fill)


def _holds_codes(folder: Path) -> bool:
    """Whatever the config says. A loader of floats would pass them over, or take them for the weights."""
    with suppress(OSError, ValueError):  # That loader reads more kinds of folder, and has its own errors.
        return bool(quantized_paths(Tensors(folder)))
    return False


def calibrating(
    layer_type: type[LinearMixin], experts_type: type[MoEMixin] | None, source: Pretrained, given: Any
) -> Callable[[Module], None]:
    """What quantizes the model once it has been loaded in floats. `given` is checked before that."""
    framework, choices, text = layer_type._framework, source.choices, None
    if not choices.quantizes:
        raise ValueError("calibration needs a float checkpoint, and a config to quantize it with")
    if isinstance(given, str | os.PathLike):
        text, given = None if given == SELF else read_text(given), None
    elif isinstance(given, list | tuple) and given and all(isinstance(item, str) for item in given):
        text, given = "\n\n".join(given), None
    else:
        given = listed(framework, given, "calibration")
    loading = source.hub | {key: value for key, value in source.options.items() if key == "trust_remote_code"}

    def quantize(model: Module) -> None:
        batches = given or listed(framework, text_batches(layer_type, model, source.name, loading, text), "")
        for batch in batches:
            batch.device = framework.device(next(iter(model.parameters())))
        heads = [head for head in head_patterns(layer_type._models, model) if head not in choices.overrides]
        chosen = choices._replace(overrides=choices.overrides | dict.fromkeys(heads))
        fit = partial(calibrate, layer_type, model, batches, None)
        quantize_model(layer_type, model, chosen, None, experts_type, fit)

    return quantize
