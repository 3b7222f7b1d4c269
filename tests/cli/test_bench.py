"""`qlayers bench` times the right thing."""

import pytest

from qlayers._config import platforms
from qlayers.cli import bench, timing


def test_the_report(qlayers, kit, monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0.001)
    monkeypatch.setattr(bench, "_MOST_COPIES", 2)
    arguments = "bench", "200x712", "--scheme=wint4", "--tokens=1,70", f"--framework={kit.name}"
    report = qlayers.report(*arguments, f"--device={kit.device}")
    assert (report["timing"], report["dtype"]) == (
        ("graph", "bfloat16") if kit.on_gpu else ("eager", "float32")
    )
    cases = [(row["shape"], row["tokens"], row["method"]) for row in report["results"]]
    assert cases == [([200, 712], tokens, kit.method) for tokens in (1, 70)]
    assert all(row["speedup"] == row["float_us"] / row["quantized_us"] > 0 for row in report["results"])
    text = qlayers(*arguments, f"--device={kit.device}", "--eager").out
    assert "called from Python" in text and text.count("200x712") == 2


def test_with_no_shapes_every_method_is_summed_over_the_projections(qlayers, kit, monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0.0001)
    monkeypatch.setattr(bench, "_MOST_COPIES", 1)
    monkeypatch.setattr(bench, "LLAMA_SHAPES", [(64, 128), (128, 256)])
    monkeypatch.setattr(bench, "TABLE_SCHEMES", ["wint4+fp8"])
    monkeypatch.setitem(platforms._TABLE, ("cpu", None, None), ("cpu", "framework"))
    report = qlayers.report("bench", "--tokens=1,9", f"--framework={kit.name}", f"--device={kit.device}")
    *_, last = bench.render(report)
    race = [row for row in report["results"] if (row["method"], row["tokens"]) == ("framework", 9)]
    speedup = sum(row["float_us"] for row in race) / sum(row["quantized_us"] for row in race)
    assert len(race) == 2 and {kit.method, "framework"} <= {row["method"] for row in report["results"]}
    assert last.split()[:3] == ["framework", "wint4", "activations=fp8_per_token"]
    assert last.endswith(f" {speedup:.2f}")


def test_queued_work_is_counted_and_compiling_is_not(monkeypatch):
    now, queued, compiled = 0.0, 5.0, set()

    def launch(name):
        nonlocal now, queued
        now, queued = now + (name not in compiled), queued + 100e-6
        compiled.add(name)

    def synchronize():
        nonlocal now, queued
        now, queued = now + queued, 0.0

    monkeypatch.setattr(timing, "perf_counter", lambda: now)
    calls = [lambda name=name: launch(name) for name in range(10)]
    assert timing.microseconds(calls, synchronize) == pytest.approx(100)


def test_refusals(qlayers, torch_cpu, paddle_cpu):
    assert "outputs by inputs" in qlayers.error("bench", "4096", status=2)
    assert "positive integer" in qlayers.error("bench", "8x8", "--tokens=1,0", status=2)
    assert "torch has no device npu; it has cpu" in qlayers.error("bench", "8x8", "--device=npu")
    on_paddle = "--framework=paddle", "--device=cpu"
    assert "no bfloat16 linear on the CPU" in qlayers.error("bench", "8x8", *on_paddle, "--dtype=bfloat16")
