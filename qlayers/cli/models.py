"""For the commands that run a model, and so need a framework and its library of models."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qlayers._calibration.text import text_batches
from qlayers._framework.protocol import Module
from qlayers.cli.runtime import Runtime

_LIBRARIES = {"torch": "transformers", "paddle": "paddleformers"}
_NAMES_OF_GPUS = {"torch": "cuda", "paddle": "gpu"}


class ModelRuntime(Runtime):
    def __init__(self, device: str | None) -> None:
        """With no `device`, it takes a GPU if there is one."""
        names = [name for name, library in _LIBRARIES.items() if find_spec(name) and find_spec(library)]
        if not names:
            raise ImportError("running a model needs torch and transformers, or Paddle and PaddleFormers")
        super().__init__(names[0])
        gpu = _NAMES_OF_GPUS[names[0]]
        self.device = (device or ("gpu" if self.find_devices("gpu") else "cpu")).replace("gpu", gpu)

    def load(self, folder: Path) -> Module:
        """Most CPUs are slow in 16 bits, so there it is in float32."""
        dtype = "float32" if self.device == "cpu" else None
        return self.ql.from_pretrained(folder, dtype=dtype, device_map=self.device)

    def batches(self, model: Module, folder: Path, text: str | None, tokens: int | None) -> list[Any]:
        return text_batches(self.ql.Linear, model, str(folder), {}, text, tokens)
