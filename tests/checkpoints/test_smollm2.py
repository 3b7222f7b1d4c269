"""SmolLM2, quantized and saved by Paddle, in PyTorch, on a rank of three, and in plain transformers."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers import get_config
from tests.checkpoints.files import holder, weight_of
from tests.checks import run_python

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

BLOCKS = int(os.environ.get("QLAYERS_TEST_BLOCKS", 2))  # of its 30
TOKENS = [1, 4093, 198, 1780, 314, 6953, 47, 2, 198, 1, 520, 9531, 198]
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
PLAIN = """
import numpy, torch, transformers
for folder in {folders}:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    numpy.save(folder + "/logits.npy", model(torch.tensor([{tokens}])).logits[0].detach().numpy())
"""


@pytest.mark.filterwarnings("ignore:.*no place for model.layers")
def test_saved_by_paddle(paddle_cpu, torch_cpu, tmp_path):
    demo, llama = pytest.importorskip("demo"), pytest.importorskip("paddle_llama")
    source, logits = demo.download(demo.MODEL), {}
    settings = transformers.AutoConfig.from_pretrained(source, num_hidden_layers=BLOCKS)
    sizes = SimpleNamespace(**settings.to_dict() | settings.rope_parameters)
    for config in (get_config("wint8"), get_config("wint4", group_size=64)):
        with paddle_cpu.lib.LazyGuard():
            saved = llama.Llama(sizes, quant_config=config)
        paddle_cpu.ql.load_checkpoint(holder(paddle_cpu, model=saved), source)
        settings.save_pretrained(folder := tmp_path / config.name)
        paddle_cpu.ql.save_checkpoint(holder(paddle_cpu, model=saved), folder)
        logits[folder] = paddle_cpu.array(saved(paddle_cpu.tensor(TOKENS)))

        with torch_cpu.lib.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype="float32")
        loaded = torch_cpu.ql.load_checkpoint(model, folder).model
        layers = {path: m for path, m in saved.named_sublayers() if isinstance(m, paddle_cpu.ql.Linear)}
        assert len(layers) == 4 * BLOCKS
        for path, layer in layers.items():
            parent, _, name = path.rpartition(".")
            parts = [loaded.get_submodule(f"{parent}.{part}") for part in FUSED.get(name, [name])]
            theirs = np.concatenate([weight_of(torch_cpu, part) for part in parts])
            assert np.array_equal(theirs, weight_of(paddle_cpu, layer)), path

    with paddle_cpu.lib.LazyGuard():
        rank = llama.Llama(saved.config, quant_config=config, tp_rank=2, tp_size=3)
    paddle_cpu.ql.load_checkpoint(holder(paddle_cpu, model=rank), folder)
    whole = weight_of(paddle_cpu, saved.layers[-1].mlp.down_proj)
    assert np.array_equal(weight_of(paddle_cpu, rank.layers[-1].mlp.down_proj), whole[:, 1024:])

    run_python(PLAIN.format(folders=list(map(str, logits)), tokens=TOKENS), blocked=["qlayers", "paddle"])
    for folder, expected in logits.items():
        np.testing.assert_allclose(np.load(folder / "logits.npy"), expected, rtol=0, atol=2e-3)
