"""`qlayers quantize` writes what the library would, and loses nothing."""

import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers import get_config
from qlayers._checkpoints.save import streaming
from tests.checkpoints.files import SAMPLES, read
from tests.checks import CONFIGS, DTYPES, assert_layer, run_python
from tests.cli.models import files_of, float_folder, small_model, small_tensors
from tests.kits import random, same_bytes


@pytest.fixture
def source(rng, tmp_path):
    folder = float_folder(tmp_path / "float", small_tensors(rng), shards=2, model_type="small")
    (folder / "tokenizer.json").write_text("new")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def flags(config):
    options = {key: value for key, value in config.to_dict().items() if key not in ("name", "symmetric")}
    given = [
        f"--{key.replace('_', '-')}={value}"
        for key, value in options.items()
        if value or key == "activations"
    ]
    return ["--scheme", config.name, *given, *["--asymmetric"] * (not config.symmetric)]


@pytest.mark.parametrize(("name", "dtype"), [(name, DTYPES[i % 3]) for i, name in enumerate(CONFIGS)])
def test_it_writes_what_the_library_does(qlayers, torch_cpu, paddle_cpu, rng, tmp_path, out, name, dtype):
    source, saved = float_folder(tmp_path / "float", small_tensors(rng, dtype), shards=2), tmp_path / "saved"
    report = qlayers.report("quantize", source, *flags(CONFIGS[name]), "-o", out)
    ql = torch_cpu.ql
    model = ql.quantize_model(
        ql.load_checkpoint(small_model(torch_cpu, dtype), source), CONFIGS[name], "lm_head"
    )
    ql.save_checkpoint(model, saved)

    tensors = read(out / "model.safetensors")
    assert same_bytes(tensors, read(saved / "model.safetensors"))
    assert report["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    for kit in (torch_cpu, paddle_cpu):
        ours, theirs = (kit.ql.load_checkpoint(small_model(kit, dtype), folder) for folder in (out, saved))
        assert same_bytes(kit.state(ours), kit.state(theirs))
        assert ours.up_proj.quant_config == theirs.up_proj.quant_config
        assert_layer(kit, ours.up_proj, random(rng, (2, 128), dtype))


def test_other_tensors_and_files_are_copied(qlayers, rng, tmp_path, out, monkeypatch):
    monkeypatch.setattr("qlayers._checkpoints.files.tensors._BAND", 50)
    others = {"odd": np.arange(3, dtype=np.int8), "steps": np.array(7), "empty": np.zeros((0, 4), np.float32)}
    others["embed.weight"] = random(rng, (33, 7), "bfloat16")
    source = float_folder(tmp_path / "float", small_tensors(rng) | others, shards=3, hidden_size=128)
    wanted = ["LICENSE", "chat_template.jinja", "generation_config.json", "merges.txt", "tokenizer.model"]
    for name in [*wanted, "pytorch_model.bin", "pytorch_model.bin.index.json", ".hidden.json"]:
        (source / name).write_text(name)

    assert qlayers.report("quantize", source, "--scheme", "wint4", "-o", out)["copied"] == wanted
    assert files_of(out).keys() == {*wanted, "config.json", "model.safetensors"}
    assert all((out / name).read_text() == name for name in wanted)
    assert json.loads((out / "config.json").read_text())["hidden_size"] == 128
    assert same_bytes({name: read(out / "model.safetensors")[name] for name in others}, others)


def test_it_needs_no_framework_and_little_memory(rng, tmp_path, out):
    tensors = {f"layers.{i}.up_proj.weight": random(rng, (256, 1024)) for i in range(64)}
    source = float_folder(tmp_path / "float", tensors | {"embed.weight": np.zeros((16384, 1024), np.float32)})
    code = f"""
import tracemalloc
from qlayers.cli import main
arguments = ["quantize", {str(source)!r}, "--scheme", "wint4", "-o", {str(out)!r}, "--overwrite"]
assert main(arguments) == 0  # loads the kernels
tracemalloc.start()
assert main(arguments) == 0 and main(["inspect", {str(out)!r}, "--reference", {str(source)!r}]) == 0
print(tracemalloc.get_traced_memory()[1])
"""
    # The layers hold 64 MiB, and so does the embedding.
    assert int(run_python(code, blocked=["torch", "paddle"]).split()[-1]) < 12 << 20


def test_a_dry_run_reports_the_same_and_writes_nothing(qlayers, source, out):
    arguments = "quantize", source, "--scheme", "nvfp4", "-o", out
    planned, text = qlayers.report(*arguments, "--dry-run"), qlayers(*arguments, "--dry-run").out
    assert not out.exists()
    assert "Would write" in text and "down_proj" in text and "an output head" in text
    assert qlayers.report(*arguments) == planned | {"written": True}
    assert (planned["format"], planned["quantized"]) == ("qlayers", ["down_proj", "up_proj"])


def test_a_hub_name_brings_its_tokenizer(qlayers, source, out, monkeypatch):
    asked = {}
    hub = SimpleNamespace(snapshot_download=lambda name, **options: asked.update({name: options}) or source)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    qlayers("quantize", "owner/model", "--revision=v2", "--scheme", "wint8", "-o", out)
    assert {"*.safetensors", "*.txt", "*.model", "*.jinja"} <= set(asked["owner/model"]["allow_patterns"])
    assert asked["owner/model"]["revision"] == "v2"
    qlayers("inspect", "owner/first", "--revision=v3", "--reference=owner/second", "--reference-revision=v4")
    assert (asked["owner/first"]["revision"], asked["owner/second"]["revision"]) == ("v3", "v4")


def test_the_source_is_never_the_output(qlayers, source, tmp_path):
    (alias := tmp_path / "alias").symlink_to(source)
    (links := tmp_path / "links").mkdir()
    for file in source.iterdir():
        (links / file.name).symlink_to(file)
    before = files_of(source)
    for model, output in (source, source), (source, alias), (links, source):
        assert "holds the source" in qlayers.error(
            "quantize", model, "--scheme=wint8", "-o", output, "--overwrite"
        )
    assert files_of(source) == before


def test_refusals(qlayers, source, out, tmp_path):
    def error(model, *arguments, status=1):
        return qlayers.error("quantize", model, "-o", out, "--scheme", "wint8", *arguments, status=status)

    for sample in SAMPLES.iterdir():
        assert "already quantized" in error(sample)
    assert "there is no folder" in error(tmp_path / "absent")
    assert "unknown scheme 'int3'" in error(source, "--scheme", "int3")
    assert "takes group_size" in error(source, "--group-size", "48")
    assert "--skip gate matches no layer" in error(source, "--skip", "gate")
    assert "not a valid regular expression" in error(source, "--skip", "re:(")
    assert "nothing to quantize" in error(source, "--skip", "*_proj")
    assert "is a file" in error(source, "-o", source / "config.json")
    assert "unrecognized arguments" in error(source, "--group", "32", status=2)
    (source / "config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')
    assert "as its config says" in error(source)
    assert not out.exists()
    with pytest.raises(FileNotFoundError):
        error(tmp_path / "absent", "--traceback")


@pytest.mark.parametrize("mishap", ["no flag", "nan", "full disk", "SIGINT", "SIGTERM"])
def test_an_earlier_checkpoint_survives(qlayers, rng, source, out, monkeypatch, mishap):
    qlayers("quantize", source, "--scheme", "wint8", "-o", out)
    (out / "tokenizer.json").write_text("old")
    before, arguments = files_of(out), ["quantize", source, "--scheme", "wint4", "-o", out, "--overwrite"]
    if mishap == "no flag":
        assert "give --overwrite" in qlayers.error(*arguments[:-1])
    elif mishap == "nan":
        float_folder(source, small_tensors(rng) | {"up_proj.weight": np.full((136, 128), np.nan, np.float32)})
        assert "up_proj.weight holds NaN or inf" in qlayers.error(*arguments)
    elif mishap == "full disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
        assert "has 100 free" in qlayers.error(*arguments)
    else:
        monkeypatch.setattr(
            streaming, "quantize_array", lambda *_: signal.raise_signal(getattr(signal, mishap))
        )
        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        try:
            assert "interrupted" in qlayers.error(*arguments, status=130)
        finally:
            signal.signal(signal.SIGINT, earlier)
    assert files_of(out) == before


def test_overwriting_keeps_other_files(qlayers, source, out):
    qlayers("quantize", source, "--scheme", "wint8", "-o", out)
    for name in ("tokenizer.json", "notes.md"):
        (out / name).write_text("old")
    qlayers("quantize", source, "--scheme", "wint4", "-o", out, "--overwrite")
    assert {layer["config"]["name"] for layer in qlayers.report("inspect", out)["layers"]} == {"wint4"}
    assert [(out / name).read_text() for name in ("tokenizer.json", "notes.md")] == ["new", "old"]
    assert len({os.stat(path).st_mode for path in out.iterdir()}) == 1


def test_a_terminal_gets_a_progress_bar(qlayers, source, out, monkeypatch):
    arguments = "quantize", source, "--scheme", "wint8", "-o", out, "--overwrite"
    assert not qlayers(*arguments).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Quantizing" in qlayers(*arguments).err


def test_a_users_files_are_replaced_only_when_asked(qlayers, source, out):
    out.mkdir()
    (source / "LICENSE").write_text("theirs")
    (out / "LICENSE").write_text("mine")
    arguments = "quantize", source, "--scheme=wint8", "-o", out
    assert "already has LICENSE; give --overwrite" in qlayers.error(*arguments)
    assert files_of(out) == {"LICENSE": b"mine"}
    (out / "LICENSE").write_text("theirs")
    qlayers(*arguments)


def test_the_source_under_another_spelling(qlayers, source):
    before = files_of(source)
    assert "holds the source" in qlayers.error(
        "quantize", source, "--scheme=wint8", "-o", source / "absent/.."
    )
    assert files_of(source) == before


def test_subfolders_are_copied_or_named(qlayers, source):
    files = "1_Pooling/config.json", "2_Dense/model.safetensors", "templates/tools/a.jinja"
    for name in (*files, "onnx/config.json", "onnx/model.onnx", "notes.pdf"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling"}, {"path": "2_Dense"}]))
    arguments = "quantize", source, "--scheme=wint8", "-o", source / "int8", "--overwrite"
    for _ in range(2):
        assert qlayers.report(*arguments)["left_out"] == ["notes.pdf", "onnx/"]
    assert all((source / "int8" / name).read_text() == name for name in files)


def test_shards_and_a_scheme_for_each_pattern(qlayers, source, out, tmp_path):
    overrides = "--override=up_*=wint4,group_size=64,symmetric=false", "--override=re:(?=up).*=mxfp4"
    arguments = "quantize", source, "--scheme=wint8", *overrides, "--overwrite", "-o"
    qlayers(*arguments, tmp_path / "whole")
    for _ in range(2):
        qlayers(*arguments, out, "--max-shard-size=10kB")
    shards = sorted(out.glob("*.safetensors"))
    assert shards[1:] and shards[0].name == f"model-00001-of-{len(shards):05}.safetensors"
    merged = {name: tensor for shard in shards for name, tensor in read(shard).items()}
    whole = read(tmp_path / "whole" / "model.safetensors")
    assert same_bytes({name: merged.pop(name) for name in whole}, whole) and not merged
    configs = {layer["name"]: layer["config"] for layer in qlayers.report("inspect", out)["layers"]}
    assert configs["up_proj"] == get_config("wint4", group_size=64, symmetric=False).to_dict()
    assert configs["down_proj"]["name"] == "wint8"
    assert "matches no layer" in qlayers.error(*arguments, out, "--override=absent=wint8")
    assert "takes group_size" in qlayers.error(
        *arguments, out, "--override=up_proj=wint8,group_size=3", status=2
    )
