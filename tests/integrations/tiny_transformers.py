"""Tiny random transformers models, and comparisons between them."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

Auto = transformers.AutoModelForCausalLM
TOKENS = torch.arange(3, 15)[None]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def tiny(kind="llama", auto=Auto, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name:  # or one that was never loaded would pass
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


def saved(folder, *args, **settings):
    tiny(*args, **settings).save_pretrained(folder)
    return folder


def hollow(folder):
    with torch.device("meta"):
        return Auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def quantized_paths(ql, model):
    return {path for path, module in model.named_modules() if isinstance(module, ql.Linear)}


def contents(model):
    return {
        name: (t.dtype, t.shape, t.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for name, t in model.state_dict().items()
    }


def assert_same(model, expected, **inputs):
    ours, theirs = contents(model), contents(expected)
    assert ours.keys() == theirs.keys()
    assert not [name for name in ours if ours[name] != theirs[name]]
    with torch.no_grad():
        assert torch.equal(*(m(TOKENS.to(m.device), **inputs).logits for m in (model, expected)))


def held_exactly(model, scheme):
    """Gives a model matrices that the scheme holds exactly, whichever way they are turned, cut or stacked.

    Every run of four along either side has the largest level of each sign, so blocks share a scale.
    """
    levels = torch.tensor({"wint4": [0, 1, 2, 3, 4, 5, 6, 7], "nvfp4": [0, 1, 2, 3, 4, 6]}[scheme])
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim < 2:  # Biases begin as zeros, which would hide mistakes.
                parameter += 0.05 * torch.randn_like(parameter)
                continue
            rows, columns = map(torch.arange, parameter.shape[-2:])
            values = levels[torch.randint(len(levels), parameter.shape)] * torch.randn_like(parameter).sign()
            for place, value in (0, levels[-1]), (2, -levels[-1]):
                values.masked_fill_((rows[:, None] + columns) % 4 == place, value)
            parameter.copy_(values / 64)
    return model.eval()


def assert_near(got, expected, bound=1e-4):
    error = ((got - expected).norm() / expected.norm()).item()
    assert error <= bound, f"off by {error:.2g} of its norm"
