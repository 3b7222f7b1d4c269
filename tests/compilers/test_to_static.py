"""`paddle.jit.to_static` gives the bits of an eager call."""

import copy

import pytest

from tests.compilers.cases import (
    CASES,
    K,
    N,
    assert_same,
    assert_same_gradients,
    first,
    share_tables,
)
from tests.kits import random

paddle = pytest.importorskip("paddle")


class Block(paddle.nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, a=None, b=None):
        return self.layer(x * 2, *[given for given in (a, b) if given is not None])


def static_twin(block, inputs=None, full_graph=True):
    """With `inputs`, for any number of tokens."""
    specs = inputs and [paddle.static.InputSpec([None, *t.shape[1:]], t.dtype) for t in inputs]
    return paddle.jit.to_static(Block(block.layer), input_spec=specs, full_graph=full_graph, backend=None)


def assert_backward_fails(y, capfd, reason):
    """Paddle prints a Python op's exception, and raises one of its own."""
    with pytest.raises(SystemError):
        y.sum().backward()
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_any_tokens_and_weights(paddle_cpu, rng, name):
    kit = paddle_cpu
    case, other = (CASES[name](kit, rng, "float32") for _ in range(2))
    block = Block(case.layer)
    static = static_twin(block, case.inputs(kit, rng, 11))
    for tokens in 11, 40:
        inputs = case.inputs(kit, rng, tokens)
        assert_same(kit, static(*inputs), block(*inputs))
    case.layer.set_state_dict(other.layer.state_dict())
    share_tables(case.layer, other.layer)
    assert_same(kit, static(*inputs), Block(other.layer)(*inputs))
    assert static.forward.get_traced_count() == 1
    assert_same(kit, copy.deepcopy(static)(*inputs), block(*inputs))


@pytest.mark.parametrize("name", CASES)
def test_gradients(paddle_cpu, rng, capfd, name):
    case = CASES[name](paddle_cpu, rng, "float32")
    case = case._replace(layer=Block(case.layer))
    static = static_twin(case.layer)
    assert_same_gradients(paddle_cpu, rng, case, static)

    x, *rest = case.inputs(paddle_cpu, rng, 9)
    x.stop_gradient = False
    y = first(static(x, *rest))
    case.layer.set_state_dict(case.layer.state_dict())
    assert_backward_fails(y, capfd, "modified by an inplace operation")


def test_paddle_grad_goes_through_a_program(paddle_cpu, rng):
    """It used to crash the process."""
    kit = paddle_cpu
    block, x = Block(kit.layer(random(rng, (N, K)), "wint4", random(rng, N))), kit.tensor(random(rng, (3, K)))
    sources = x, block.layer.bias
    x.stop_gradient = block.layer.bias.stop_gradient = False
    found, expected = (paddle.grad(one(x).square().sum(), sources) for one in (static_twin(block), block))
    assert_same(kit, tuple(found), tuple(expected))
    assert block.layer.bias is sources[1] and all(source.grad is None for source in sources)


def test_a_layer_by_itself(paddle_cpu, rng):
    case = CASES["wint4"](paddle_cpu, rng, "bfloat16")
    (x,) = case.inputs(paddle_cpu, rng, 3, "bfloat16")
    expected, static = case.layer(x), paddle.jit.to_static(case.layer, full_graph=True, backend=None)
    assert_same(paddle_cpu, static(x), expected)
    recorded = paddle.jit.dy2static.parameter_recorder._global_parameter_recorder.params_dict
    before = set(recorded)
    with pytest.raises(ValueError, match=rf"x must have shape \[..., {K}\]"):
        static(x[:, 1:])
    assert set(recorded) <= before  # What a failed trace leaves there crashes a later one.


@pytest.mark.parametrize("black_list, dtype", [(None, "float16"), ({"matmul_v2"}, "float32")])
def test_amp_inside_a_program(paddle_cpu, rng, black_list, dtype):
    """There, unlike in eager mode, auto_cast takes effect on the CPU."""
    case = CASES["wint4"](paddle_cpu, rng, "float32")

    def mixed(x):
        with paddle.amp.auto_cast(custom_black_list=black_list):
            return case.layer(x)

    (x,) = case.inputs(paddle_cpu, rng, 3)
    y = paddle.jit.to_static(mixed, full_graph=True, backend=None)(x)
    assert_same(paddle_cpu, y, copy.deepcopy(case.layer).to(dtype=dtype)(x.cast(dtype)))


def test_without_full_graph(paddle_cpu, rng):
    case = CASES["wint4"](paddle_cpu, rng, "float32")
    block, inputs = Block(case.layer), case.inputs(paddle_cpu, rng, 3)
    assert_same(paddle_cpu, static_twin(block, full_graph=False)(*inputs), block(*inputs))


def test_the_function_and_quantized_input(paddle_cpu, rng):
    ql, bias = paddle_cpu.ql, paddle_cpu.tensor(random(rng, N))
    weight = ql.quantize(paddle_cpu.weight(random(rng, (N, K))), "wfp8afp8")

    def products(x, codes):
        return ql.linear(x, weight, bias), ql.linear(codes, weight, out_dtype="bfloat16")

    x = paddle_cpu.tensor(random(rng, (2, 3, K)))
    inputs = x, ql.functional.fp8_per_token_quant(x)
    static = paddle.jit.to_static(products, full_graph=True, backend=None)
    assert_same(paddle_cpu, static(*inputs), products(*inputs))


@pytest.mark.parametrize("full_graph", [True, False])
def test_weight_only_linear_is_traced_as_its_namesake_is(paddle_cpu, rng, full_graph):
    kit, quant = paddle_cpu, paddle_cpu.ql.functional
    codes, scales = quant.weight_quantize(kit.tensor(random(rng, (128, 64))), "weight_only_int4", 80, 64)
    values, bias = random(rng, (2, 3, 128)), kit.tensor(random(rng, 64))

    def product(x):
        return quant.weight_only_linear(x * 2, codes, bias, scales, "int4", group_size=64)

    def with_gradient(function):
        y = function(x := paddle.to_tensor(values, stop_gradient=False))
        y.sum().backward()
        return y, x.grad

    static = paddle.jit.to_static(product, full_graph=full_graph, backend=None)
    assert_same(kit, with_gradient(static), with_gradient(product))


def test_other_functions_break_the_graph_or_are_refused_by_name(paddle_cpu, rng):
    x = paddle_cpu.tensor(random(rng, (3, K)))

    def scales(x):
        return paddle_cpu.ql.functional.fp8_per_token_quant(x * 2)[1] + 1

    assert_same(paddle_cpu, paddle.jit.to_static(scales, full_graph=False, backend=None)(x), scales(x))
    with pytest.raises(NotImplementedError, match=r"cannot trace functional\.fp8_per_token_quant"):
        paddle.jit.to_static(scales, full_graph=True, backend=None)(x)


def test_x_may_be_a_parameter_a_constant_or_a_keyword(paddle_cpu, rng):
    kit, ql = paddle_cpu, paddle_cpu.ql
    layer, weight = CASES["wint4"](kit, rng, "float32").layer, ql.quantize(paddle.randn([K, N]), "wint8")
    queries, constant = paddle.create_parameter([3, K], "float32"), kit.tensor(random(rng, (2, K)))

    def products(x, bias):
        y = ql.linear(bias=bias, weight=weight, x=x)
        return layer(queries), layer(constant), paddle.ones([y.shape[0]]), y

    specs = [paddle.static.InputSpec([None, K]), paddle.static.InputSpec([N])]
    inputs, gradients = (kit.tensor(random(rng, (5, K))), kit.tensor(random(rng, N))), []
    static = paddle.jit.to_static(products, specs, full_graph=True, backend=None)
    assert_same(kit, static(*inputs), products(*inputs))
    for function in static, products:
        function(*inputs)[0].square().sum().backward()
        gradients.append(queries.grad.clone())
        queries.clear_gradient()
    assert_same(kit, *gradients)


@pytest.mark.filterwarnings("ignore")
def test_saving_a_program_is_refused(paddle_cpu, rng, tmp_path):
    layer, specs = paddle_cpu.layer(random(rng, (N, K)), "wint8"), [paddle.static.InputSpec([None, K])]

    def function(x):
        return layer(x)

    for saved in (Block(layer), function, paddle.nn.Sequential(layer)):
        with pytest.raises(NotImplementedError, match="save_checkpoint"):
            paddle.jit.save(saved, str(tmp_path / "model"), specs)
    assert not list(tmp_path.iterdir()) and layer(paddle.ones([1, K])).shape == [1, N]
    paddle.jit.save(floats := paddle.nn.Linear(K, N), str(tmp_path / "model"), specs)
    assert paddle.allclose(paddle.jit.load(str(tmp_path / "model"))(x := paddle.ones([1, K])), floats(x))


class Reading(Block):
    def forward(self, x):
        return x @ self.layer.weight


def test_a_program_that_reads_the_weight_follows_a_reload(paddle_cpu, rng):
    layer, other = (paddle_cpu.layer(random(rng, (8, 64)), "wint8") for _ in range(2))
    static, x = paddle.jit.to_static(Reading(layer), full_graph=True, backend=None), paddle.randn([3, 64])
    static(x)
    layer.set_state_dict(other.state_dict())
    assert paddle.equal_all(static(x), x @ other.dequantized_weight())


def test_a_traced_model_runs_the_layers_that_replace_its_own(paddle_cpu):
    static = paddle.jit.to_static(Block(paddle.nn.Linear(64, 8)), full_graph=True, backend=None)
    static(x := paddle.randn([3, 64]))
    assert paddle.equal_all(paddle_cpu.ql.quantize_model(static, "wint4")(x), static.layer(x * 2))


class Long(Reading):
    def forward(self, x):
        y = super().forward(x) / self.layer.weight.shape[0]
        for _ in range(8):  # Paddle runs short graphs eagerly.
            y = y * 1.5 - y * 0.5
        return y


def test_a_translated_function_reads_floats(paddle_cpu, rng):
    model, x = Long(paddle_cpu.layer(random(rng, (8, 64)), "wint8")), paddle.randn([3, 64])
    expected = model(x)
    assert paddle.allclose(paddle.jit.to_static(model, full_graph=False, backend=None)(x), expected)
