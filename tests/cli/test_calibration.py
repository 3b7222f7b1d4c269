"""`qlayers quantize --calibrate` and `qlayers evaluate`."""

import pytest
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel

from qlayers._calibration.text import TextBatches
from tests.calibration.test_text import INT4, SMALL, TEXT, ql, with_tokenizer
from tests.integrations.tiny_transformers import TOKENS, Auto, contents, saved, tiny, torch, transformers

WINT4 = "--scheme", "wint4", "--group-size", 32
MOE = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 4}


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return file


def test_it_writes_what_python_makes_and_evaluates_it_alike(qlayers, tmp_path, text):
    source, output = with_tokenizer(tmp_path / "model"), tmp_path / "out"
    qlayers("quantize", source, *WINT4, "--skip", "o_proj", "--calibrate", text, "-o", output)
    expected = ql.from_pretrained(source, INT4, skip="o_proj", calibration=text)
    assert contents(ql.from_pretrained(output)) == contents(expected)

    batches = TextBatches(ql.Linear, expected, transformers.ByT5Tokenizer()).of(TEXT)
    result = ql.evaluate(expected, tiny(**SMALL), batches)
    report = qlayers.report("evaluate", output, "--reference", source, "--text", text)
    assert report["kl"] == pytest.approx(result.kl, rel=1e-3) and report["tokens"] == 4 * 256
    assert [layer["name"] for layer in report["layers"]] == list(result.layers)
    assert (
        f"KL from float: {result.kl:.4f}"
        in qlayers("evaluate", output, "--reference", source, "--text", text).out
    )


@pytest.mark.parametrize("scheme", [WINT4, ("--scheme", "tensor_wise_fp8")], ids=["wint4", "fp8"])
def test_its_own_text_gives_a_checkpoint_that_plain_transformers_loads(qlayers, tmp_path, scheme):
    source, (plain, output) = with_tokenizer(tmp_path / "model"), (tmp_path / name for name in "ab")
    tiny(**SMALL).bfloat16().save_pretrained(source)
    qlayers("quantize", source, *scheme, "-o", plain)
    qlayers("quantize", source, *scheme, "--calibrate", "self", "--calibration-tokens", 256, "-o", output)
    before, after = (load_file(folder / "model.safetensors") for folder in (plain, output))
    assert all((after[name].shape, after[name].dtype) == (t.shape, t.dtype) for name, t in before.items())
    assert [name[-11:] for name in after.keys() - before] == ["input_scale"] * (0 if scheme is WINT4 else 7)
    assert all((tensor > 0).all() for name, tensor in after.items() if name.endswith("scale"))
    ours, theirs = (
        load(output)(TOKENS).logits.float() for load in (ql.from_pretrained, Auto.from_pretrained)
    )
    assert torch.dist(ours, theirs) < 0.03 * ours.norm()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", MOE),
        pytest.param("gpt_oss", MOE | {"head_dim": 16}, marks=pytest.mark.full),
        pytest.param("gpt2", {}, marks=pytest.mark.full),
        pytest.param("gpt_neox", {}, marks=pytest.mark.full),
        pytest.param(
            "t5",
            {"auto": transformers.AutoModelForSeq2SeqLM, "d_ff": 64, "decoder_start_token_id": 0},
            marks=pytest.mark.full,
        ),
    ],
)
def test_layers_are_found_under_the_names_in_the_files(qlayers, tmp_path, text, kind, settings):
    source, errors = saved(tmp_path / "model", kind, **SMALL | settings), []
    letters = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(source)
    for name, flags in ("plain", []), ("calibrated", ["--calibrate", text]):
        assert (
            "rounded to nearest" not in qlayers("quantize", source, *WINT4, *flags, "-o", tmp_path / name).err
        )
        errors.append(qlayers.report("evaluate", tmp_path / name, "--reference", source, "--text", text))
    assert errors[1]["error"] < 0.8 * errors[0]["error"]


def test_a_refusal_writes_nothing(qlayers, tmp_path, text):
    source, output = with_tokenizer(tmp_path / "model", "bert", transformers.AutoModel), tmp_path / "out"
    command = "quantize", source, *WINT4, "-o", output
    assert "no text file" in qlayers.error(*command, "--calibrate", tmp_path / "absent")
    assert "need --calibrate" in qlayers.error(*command, "--device", "cpu")
    assert "BertModel cannot write text" in qlayers(*command, "--calibrate", "self", status=1).err
    assert qlayers.report(*command, "--calibrate", text, "--dry-run")["calibration"] == str(text)
    assert not output.exists()
