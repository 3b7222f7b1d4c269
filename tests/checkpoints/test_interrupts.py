"""A load that is interrupted, or whose files change, leaves a model that is whole, old, or refuses to run."""

import inspect
import os
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from qlayers._checkpoints.load.model import Plan
from tests.checkpoints.files import holder, linear
from tests.kits import random


def norm(kit):
    return kit.lib.nn.LayerNorm(64).to(kit.device)


def build(kit):
    parallel = kit.ql.ColumnParallelLinear(64, 64, bias=True, quant_config="wint8", device=kit.device)
    return kit.lib.nn.Sequential(linear(kit, 64, 64, bias=True), norm(kit), parallel)


@pytest.fixture
def saves(kit, rng, tmp_path):
    """Two folders, and a function that tells which of them a model computes as."""
    x, outputs = kit.tensor(random(rng, (2, 64))), {}
    for name, scheme in ("old", None), ("new", "wint4"):
        layers = [kit.layer(random(rng, (64, 64)), own, random(rng, 64)) for own in (scheme, "wint8")]
        model = kit.lib.nn.Sequential(layers[0], norm(kit), layers[1])
        kit.ql.save_checkpoint(model, tmp_path / name)
        outputs[name] = kit.array(kit.ql.load_checkpoint(build(kit), tmp_path / name)(x))

    def state_of(model):
        try:
            y = kit.array(model.forward(x))
        except RuntimeError as error:
            assert "load it again" in str(error)
            return "refuses"
        return next((name for name, output in outputs.items() if np.array_equal(y, output)), "mixed")

    return tmp_path / "old", tmp_path / "new", state_of


def load_until(kit, model, folder, stop):
    """Interrupts the load at that call of one of our functions. Returns how many calls there were."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        code = frame.f_code
        if (
            event == "call"
            and f"{os.sep}qlayers{os.sep}" in code.co_filename
            and not code.co_flags & inspect.CO_GENERATOR
        ):
            calls += 1
            if calls == stop:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        kit.ql.load_checkpoint(model, folder)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return calls


def test_ctrl_c(kit, saves, tmp_path):
    old, new, state_of = saves
    total, seen = load_until(kit, kit.ql.load_checkpoint(build(kit), old), new, None), set()
    for stop in np.linspace(1, total + 50, 16, dtype=int):
        model = kit.ql.load_checkpoint(build(kit), old)
        load_until(kit, model, new, stop)
        seen.add(state := state_of(model))
        if state == "refuses":
            with pytest.raises(RuntimeError, match="load it again"):
                kit.ql.save_checkpoint(model, tmp_path / "mixed")
        assert state_of(kit.ql.load_checkpoint(model, new)) == "new"
    assert seen == {"old", "refuses", "new"}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_changes_during_the_load(kit, saves, monkeypatch, in_place):
    old, new, state_of = saves
    file, apply, model = new / "model.safetensors", Plan.apply, build(kit)

    def change_then_apply(plan):
        if in_place:
            file.write_bytes(file.read_bytes()[:-64] + bytes(64))
            os.utime(file, (1, 1))
        else:
            os.replace(old / file.name, file)
        apply(plan)

    monkeypatch.setattr(Plan, "apply", change_then_apply)
    with pytest.raises(ValueError, match="was changed") if in_place else nullcontext():
        kit.ql.load_checkpoint(model, new)
    assert state_of(model) == ("refuses" if in_place else "new")


def test_a_half_loaded_part_keeps_its_model_from_being_saved(kit, saves, tmp_path, monkeypatch):
    def interrupt(plan):
        raise KeyboardInterrupt

    model = holder(kit, part=kit.ql.load_checkpoint(build(kit), saves[0]))
    monkeypatch.setattr(Plan, "apply", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kit.ql.load_checkpoint(model.part, saves[1])
    with pytest.raises(RuntimeError, match="load it again"):
        kit.ql.save_checkpoint(model, tmp_path / "mixed")
