"""What a release saved of every layer class still opens, and computes what it did."""

import io
import pickle

import numpy as np
import pytest

from tests.checks import ROOT
from tests.layers.saved import SHARDS, WHOLE, Zoo, random

RELEASE = ROOT / "tests/data/layers-0.1.0"


@pytest.fixture(params=["torch", "paddle"])
def name(request):
    pytest.importorskip(request.param)
    return request.param


def assert_outputs(name, layers):
    with np.load(RELEASE / name / "outputs.npz") as expected:
        for path, layer in layers.items():
            np.testing.assert_allclose(Zoo(name).output(layer), expected[path], 1e-5, 1e-5, err_msg=path)


def test_every_layer_class_has_saved_files(name):
    zoo = Zoo(name)
    classes = {export for export in zoo.ql.__all__ if export.endswith(("Linear", "MoE"))}
    assert {type(layer).__name__ for layer in zoo.blank(WHOLE).values()} == classes


def test_pickles_open_and_reload(name):
    zoo, (model, half) = Zoo(name), pickle.loads((RELEASE / name / "layers.pickle").read_bytes())
    assert_outputs(name, model)
    for path in WHOLE | SHARDS:
        zoo.fill(model[path])
    assert_outputs(name, pickle.loads(pickle.dumps(model)))

    with pytest.raises(RuntimeError, match=r"never loaded weight \(shard 1\).*bias"):
        zoo.output(half)
    half.weight.weight_loader(half.weight, zoo.weight(random(8, 64, seed=4)[4:]), 1)
    half.bias.weight_loader(half.bias, random(8, seed=4))
    assert_outputs(name, {"merged": half})


def test_state_dicts_load(name):
    zoo = Zoo(name)
    model, state = zoo.blank(WHOLE | SHARDS), zoo.lib.load(str(RELEASE / name / "state_dict"))
    (model.load_state_dict if zoo.is_torch else model.set_state_dict)(state)
    assert_outputs(name, model)


@pytest.mark.parametrize("writer", ["torch", "paddle"])
def test_checkpoints_load(name, writer):
    zoo = Zoo(name)
    assert_outputs(name, zoo.ql.load_checkpoint(zoo.blank(WHOLE), RELEASE / writer / "checkpoint"))


def test_new_pickles_name_only_paths_that_stay(name):
    """A name that leaves this list needs a row in `qlayers/_moved.py`."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, attribute):
            named.add(f"{module}.{attribute}" if module.startswith("qlayers") else module)
            return super().find_class(module, attribute)

    zoo = Zoo(name)
    Recorder(io.BytesIO(pickle.dumps((zoo.loaded(WHOLE | SHARDS), zoo.half_loaded())))).load()
    assert {path for path in named if path.startswith(("qlayers", f"{name}_impl"))} == {
        "qlayers._sharding.group.Group",
        "qlayers._sharding.sharded._unpickle",
        "qlayers._weight.weight._unpickle",
        *(f"{name}_impl.{file}" for file in ("collectives", "framework", "layers", "moe", "mot", "parallel")),
    }
