"""SmolLM2, through the demo, in both frameworks."""

import copy
import re

import pytest


@pytest.mark.parametrize(
    ("tokens", "bounds"),
    [
        pytest.param(64, {"wint8": 0.0036, "wint4": 0.41}, id="openings"),
        pytest.param(None, {"wint8": 0.004, "wint4": 0.37}, id="whole texts", marks=pytest.mark.full),
    ],
)
def test_demo(torch_cpu, paddle_cpu, capsys, monkeypatch, tokens, bounds):
    demo = pytest.importorskip("demo")
    whole = demo.sample_texts
    monkeypatch.setattr(demo, "sample_texts", lambda tokenizer: [text[:tokens] for text in whole(tokenizer)])
    demo.main(["--cpu", "--tokens", "6"])
    sections = dict(section.split("\n", 1) for section in capsys.readouterr().out.strip().split("\n\n"))
    for scheme, most in bounds.items():
        report = sections[scheme]
        divergences = [float(kl) for kl in re.findall(r"KL (\S+)", report)]
        assert len(divergences) == 2 and all(0 < kl <= most for kl in divergences)
        assert float(re.search(r"at most (\S+)", report)[1]) < 2e-3
        in_torch, in_paddle = re.findall(r"^    (.*)", report, re.MULTILINE)
        assert in_torch == in_paddle and "ravity" in in_torch


@pytest.mark.full
def test_demo_calibrates(torch_cpu, paddle_cpu, capsys, tmp_path):
    """On the first two blocks, with a head of its own."""
    demo, transformers = pytest.importorskip("demo"), pytest.importorskip("transformers")
    source = demo.download(demo.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=2)
    model.config.tie_word_embeddings, model.lm_head = False, copy.deepcopy(model.lm_head)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    demo.main(["--cpu", "--tokens", "2", "--model", str(tmp_path), "--schemes", "wint4", "--calibrate"])
    *_, nearest, _, in_torch, in_paddle = map(float, re.findall(r"KL (\S+)", capsys.readouterr().out))
    assert 0 < in_torch < 0.7 * nearest and in_paddle == pytest.approx(in_torch, rel=0.01)
