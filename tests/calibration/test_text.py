"""Calibrating a published model on text."""

import pytest

from qlayers import get_config
from qlayers._calibration.text import TextBatches, read_text
from tests.integrations.tiny_transformers import contents, quantized_paths, saved, tiny, torch, transformers

ql = pytest.importorskip("qlayers.torch")

INT4 = get_config("wint4", group_size=32)
TEXT = "Ein Bär, two bears.\n" + " ".join(f"{n} times {n} is {n * n}." for n in range(40))
SMALL = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def with_tokenizer(folder, *kind, **settings):
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return saved(folder, *kind, **SMALL | settings)


def test_from_pretrained_takes_a_file_strings_or_batches(tmp_path):
    folder, file = with_tokenizer(tmp_path / "model"), tmp_path / "text.txt"
    file.write_text(TEXT, "utf-8")
    expected = tiny(**SMALL)
    batches = TextBatches(ql.Linear, expected, transformers.ByT5Tokenizer()).of(TEXT)
    ql.quantize_model(expected, INT4, skip=["lm_head", "o_proj"], calibration=batches)
    for given in (file, str(file), [TEXT], iter(batches)):
        model = ql.from_pretrained(folder, INT4, skip="o_proj", calibration=given)
        assert contents(model) == contents(expected) and len(quantized_paths(ql, model)) == 6
    assert contents(model) != contents(ql.from_pretrained(folder, INT4, skip="o_proj"))


@pytest.mark.parametrize(
    ("config", "given", "error", "message"),
    [
        (None, "self", ValueError, "needs a float checkpoint, and a config"),
        (INT4, "absent.txt", FileNotFoundError, "no text file absent.txt"),
        (INT4, [], ValueError, "holds no batches"),
        (INT4, [" "], ValueError, "no text"),
    ],
)
def test_from_pretrained_refuses(tmp_path, config, given, error, message):
    with pytest.raises(error, match=message):
        ql.from_pretrained(with_tokenizer(tmp_path), config, calibration=given)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_writes_from_its_own_distribution_with_a_seed_of_its_own(device):
    model = tiny(**SMALL, eos_token_id=7)
    model.lm_head = torch.nn.Linear(64, 384).requires_grad_(False)
    model.lm_head.weight.zero_()
    model.lm_head.bias.fill_(-50)[[5, 6, 7]] = torch.tensor([3.0, 1.0, 9.0]).log()
    model.to(device)
    writer, state = TextBatches(ql.Linear, model, transformers.ByT5Tokenizer(), 1024), torch.get_rng_state()
    tokens = writer.own_tokens()
    assert len(tokens) == 1024 and tokens.count(5) / tokens.count(6) == pytest.approx(3, rel=0.2)
    assert tokens.count(7) < 3 and tokens == writer.own_tokens() and torch.get_rng_state().equal(state)


def test_each_passage_is_followed_by_quotes_of_itself():
    tokens = TextBatches(ql.Linear, tiny(**SMALL), transformers.ByT5Tokenizer(), 2 * 96).own_tokens()
    for text in ("".join(map(chr, tokens[at : at + 96])) for at in (0, 96)):
        assert all(text[at : at + 8] in 2 * text[:64] for at in range(64, 96, 8))


def test_rows_are_framed_and_come_from_all_of_a_text():
    model = tiny(**SMALL, max_position_embeddings=33)
    (batch,) = TextBatches(ql.Linear, model, transformers.ByT5Tokenizer(), 96).of(
        "a" * 99 + "b" * 99 + "c" * 99
    )
    assert batch["input_ids"].tolist() == [[ord(letter) + 3] * 32 + [1] for letter in "abc"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_write_them(tmp_path, encoding):
    (file := tmp_path / "text").write_text(TEXT, encoding, newline="\r\n")
    assert read_text(file) == TEXT


@pytest.mark.parametrize(("data", "message"), [(b" \n", "holds no text"), (b"B\xe4r", "not UTF-8.*byte 1")])
def test_other_files_are_refused(tmp_path, data, message):
    (file := tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(file)
