"""Saving over a checkpoint keeps the user's files, and a whole checkpoint at every step."""

import json
import os
import shutil
import warnings
from itertools import count

import pytest

from tests.checkpoints.files import GPTQ, gptq, holder, linear, write
from tests.kits import random, same_bytes


@pytest.fixture
def kit(torch_cpu):
    """Files are handled by the same code in both frameworks."""
    return torch_cpu


@pytest.fixture
def model(kit, rng):
    return holder(kit, proj=kit.layer(random(rng, (8, 64)), "mxfp4"))


@pytest.fixture(params=["single", "sharded", "ours"])
def folder(request, kit, rng, tmp_path):
    """It holds an earlier checkpoint."""
    (folder := tmp_path / "checkpoint").mkdir()
    write(folder, GPTQ, gptq(rng, "proj", 8, 64)[0], shards=2 if request.param == "sharded" else 1)
    if request.param == "ours":
        kit.ql.save_checkpoint(holder(kit, proj=kit.layer(random(rng, (8, 64)), "nvfp4")), folder)
    return folder


def loaded(kit, folder):
    """The state, and whether loading warned of a config from another save."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = kit.ql.load_checkpoint(holder(kit, proj=linear(kit, 8, 64)), folder)
    return kit.state(model), any("is not the one saved" in str(warning.message) for warning in caught)


def before_each_step(patch, action):
    def preceded(function):
        return lambda *args, **options: (action(), function(*args, **options))[1]

    for name in ("fsync", "replace", "unlink"):
        patch.setattr(os, name, preceded(getattr(os, name)))


def test_other_files_and_keys_are_kept(kit, model, folder):
    others = {"tokenizer.json": "{}", "adapter.safetensors": "", "quantize_config.json": json.dumps(GPTQ)}
    for name, text in others.items():
        (folder / name).write_text(text)
    earlier = {"hidden_size": 64, "text_config": {"layers": 1, "quantization_config": GPTQ}}
    (folder / "config.json").write_text(json.dumps(earlier | {"compression_config": GPTQ}), "utf-8-sig")
    kit.ql.save_checkpoint(model, folder)

    assert {path.name for path in folder.iterdir()} == {*others, "config.json", "model.safetensors"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    config = json.loads((folder / "config.json").read_text())
    assert config.keys() == {*earlier, "quantization_config", "qlayers"}
    assert (config["hidden_size"], config["text_config"]) == (64, {"layers": 1})
    state, warned = loaded(kit, folder)
    assert same_bytes(state, kit.state(model)) and not warned


def test_a_process_that_dies_at_any_step(kit, model, folder, tmp_path, monkeypatch):
    old, old_config, moments = loaded(kit, folder)[0], (folder / "config.json").read_bytes(), []
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments)))))
        kit.ql.save_checkpoint(model, folder)
    seen = set()
    for moment in moments:
        state, warned = loaded(kit, moment)
        is_new = same_bytes(state, kit.state(model))
        assert is_new or same_bytes(state, old)
        assert warned == (is_new and (moment / "config.json").read_bytes() == old_config)
        seen.add((is_new, warned))
    assert seen == {(False, False), (True, True), (True, False)}


@pytest.mark.parametrize("step", range(4))
def test_an_interrupt_never_leaves_a_mix(kit, model, folder, monkeypatch, step):
    def interrupt():
        if next(steps) == step:
            raise KeyboardInterrupt

    old, steps = loaded(kit, folder)[0], count()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_each_step(patch, interrupt)
        kit.ql.save_checkpoint(model, folder)
    state, warned = loaded(kit, folder)
    assert same_bytes(state, old if step < 3 else kit.state(model)) and not warned
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_float_model_is_replaced_only_when_asked(kit, rng, model, tmp_path, shards):
    (folder := tmp_path / "float").mkdir()
    write(folder, None, {"proj.weight": random(rng, (8, 64)), "norm.weight": random(rng, 8)}, shards)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    for spelling in folder, folder / "absent" / "..":
        with pytest.raises(FileExistsError, match=r"holds a float model.*overwrite=True"):
            kit.ql.save_checkpoint(model, spelling)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    kit.ql.save_checkpoint(model, folder, overwrite=True)
    assert same_bytes(loaded(kit, folder)[0], kit.state(model))


def test_floats_are_kept_though_a_config_calls_them_quantized(kit, rng, model, tmp_path):
    write(tmp_path, GPTQ, {"proj.weight": random(rng, (8, 64))})
    with pytest.raises(FileExistsError, match="holds a float model"):
        kit.ql.save_checkpoint(model, tmp_path)
