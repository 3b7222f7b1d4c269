"""`torch.export` captures a model's products as our ops."""

import io

import pytest

torch = pytest.importorskip("torch")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = torch.nn.Linear(256, 256), torch.nn.Linear(256, 64)

    def forward(self, x):
        return torch.nn.functional.linear(self.called(x).to(self.read.weight.dtype), self.read.weight)


@pytest.mark.parametrize(("scheme", "strict"), [("wint4", False), ("fp8", True)])
def test_a_program_gives_the_same_bits_and_saves(torch_cpu, scheme, strict):
    model, x = torch_cpu.ql.quantize_model(Model(), scheme), torch.randn(7, 256)
    program = torch.export.export(
        model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("tokens")}], strict=strict
    )
    torch.export.save(program, stream := io.BytesIO())
    assert len(stream.getvalue()) < 2 * 256 * 320
    for again in program, program.run_decompositions(), torch.export.load(io.BytesIO(stream.getvalue())):
        assert torch.equal(again.module()(x), model(x))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_transformers_model_with_experts(torch_cpu, strict):
    from tests.integrations.tiny_transformers import TOKENS, tiny

    floats = tiny("mixtral", num_hidden_layers=1, num_key_value_heads=4, num_local_experts=2, use_cache=False)
    model = torch_cpu.ql.quantize_model(floats, "wint4")
    program = torch.export.export(model, (TOKENS,), strict=strict)
    assert torch.equal(program.module()(TOKENS).logits, model(TOKENS).logits)
