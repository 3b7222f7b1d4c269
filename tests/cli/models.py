"""Small float checkpoints."""

import json

from tests.checkpoints.files import holder, linear, write
from tests.kits import random

SHAPES = {"up_proj": (136, 128), "down_proj": (24, 256), "lm_head": (10, 128)}


def float_folder(folder, tensors, shards=1, **config):
    folder.mkdir(exist_ok=True)
    write(folder, None, tensors, shards)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def small_tensors(rng, dtype="float32"):
    tensors = {f"{name}.weight": random(rng, shape, dtype, 0.05) for name, shape in SHAPES.items()}
    return tensors | {"up_proj.bias": random(rng, 136, dtype)}


def small_model(kit, dtype="float32"):
    return holder(
        kit, **{name: linear(kit, *shape, dtype, name == "up_proj") for name, shape in SHAPES.items()}
    )


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
