"""`quantize_model(calibration=...)` and `evaluate`, on models that it knows nothing about."""

import contextvars
import copy
import signal
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers import get_config
from tests.calibration.test_solver import correlated
from tests.kits import random, same_bytes

K, INT4 = 64, get_config("wint4", group_size=32)


def module(kit, forward, seed=0, dtype="float32", names="abc"):
    """A model of square linears, whose code is `forward`."""
    model, rng = type("Model", (kit.Module,), {"forward": forward})(), np.random.default_rng(seed)
    for name in names:
        setattr(
            model, name, kit.float_linear(random(rng, (K, K), dtype, K**-0.5), random(rng, K, dtype, 0.1))
        )
    return model


def chain(self, x, gain=1.0):
    return self.c(self.a(x).tanh() * self.b(x)) * gain + x


def samples(kit, dtype="float32", seed=1):
    """Four batches to calibrate on, and one to test on."""
    x = correlated(np.random.default_rng(seed), 1000, K).astype(dtype).reshape(5, 2, 100, K)
    return [kit.tensor(batch) for batch in x[:4]], [kit.tensor(x[4])]


def gain(kit, original, config, batches, tests, **options):
    """The calibrated model, and its error over that of rounding to nearest."""
    nearest = kit.ql.quantize_model(copy.deepcopy(original), config, **options)
    model = kit.ql.quantize_model(copy.deepcopy(original), config, calibration=batches, **options)
    found, plain = (kit.ql.evaluate(one, original, tests) for one in (model, nearest))
    return model, found.error / plain.error


@pytest.mark.parametrize("config", [INT4, "nvfp4", "wfp8"], ids=["wint4", "nvfp4", "wfp8"])
def test_it_gains_and_gives_an_ordinary_checkpoint(lib, config, tmp_path):
    batches, tests = samples(lib)
    model, ratio = gain(lib, module(lib, chain), config, iter(batches), tests)
    assert ratio < 0.7 and model.a.quant_config == get_config(config) and model.a.training
    lib.ql.save_checkpoint(model, tmp_path)
    loaded = lib.ql.load_checkpoint(module(lib, chain, seed=1), tmp_path)
    assert same_bytes(lib.array(loaded(tests[0])), lib.array(model(tests[0])))


def test_the_same_inputs_give_the_same_bytes_in_any_form(lib):
    batches, _ = samples(lib)
    forms = batches, [(x, 1.0) for x in batches], [{"gain": 1.0, "x": x} for x in batches]
    first, *others = (
        lib.state(lib.ql.quantize_model(module(lib, chain), INT4, calibration=f)) for f in forms
    )
    assert all(same_bytes(first, other) for other in others)


def test_both_frameworks_gain_alike(torch_cpu, paddle_cpu):
    first, second = (gain(kit, module(kit, chain), INT4, *samples(kit))[1] for kit in (torch_cpu, paddle_cpu))
    assert first == pytest.approx(second, rel=0.1)


def test_a_layer_makes_up_for_the_error_before_it(torch_cpu):
    """With 8 bits, the last layer adds next to no error, so all that it gains is from the first one's."""
    kit, original = torch_cpu, module(torch_cpu, lambda self, x: self.b(self.a(x)), names="ab")
    batches, tests = samples(kit)
    errors = [
        kit.ql.evaluate(
            kit.ql.quantize_model(copy.deepcopy(original), INT4, overrides={"b": last}, calibration=batches),
            original,
            tests,
        ).error
        for last in ("wint8", None)
    ]
    assert errors[0] < errors[1]


def test_each_expert_is_fitted_to_its_own_tokens(lib):
    def routed(self, text, image, few):
        outputs = [self.a(text), self.b(image)] if image is not None else [self.a(text)]
        return self.e(sum(outputs) + self.c(few).sum(0))

    (texts, text), (images, image) = samples(lib, seed=1), samples(lib, seed=2)
    few = lib.tensor(random(np.random.default_rng(0), (3, K)))
    batches = [(texts[0], None, few), *((t, i, few) for t, i in zip(texts[1:], images[1:], strict=True))]
    original = module(lib, routed, names="abcde")
    with pytest.warns(UserWarning, match="too few tokens.*rounded to nearest: c, d$"):
        model = lib.ql.quantize_model(copy.deepcopy(original), INT4, calibration=batches)
    nearest = lib.ql.quantize_model(copy.deepcopy(original), INT4)
    found, plain = (lib.ql.evaluate(m, original, [(*text, *image, few)]).layers for m in (model, nearest))
    assert found["a"] < 0.6 * plain["a"] and found["b"] < 0.6 * plain["b"]
    assert all(same_bytes(lib.state(getattr(model, n)), lib.state(getattr(nearest, n))) for n in "cd")


@pytest.mark.parametrize(("scheme", "span"), [("tensor_wise_fp8", 448), ("nvfp4", 448 * 6)])
def test_static_scales_cover_every_call(lib, scheme, span):
    config = get_config(scheme, activations="nvfp4") if scheme == "nvfp4" else get_config(scheme)
    batches, _ = samples(lib)
    model = module(lib, lambda self, x: self.b(x) + self.a(x) + self.a(x * 4), names="ab")
    lib.ql.quantize_model(
        model, config, overrides={"b": get_config(config, input_scale=0.5)}, calibration=batches
    )
    largest = 4 * max(abs(lib.array(x)).max() for x in batches)
    assert (
        model.a.quant_config.input_scale == lib.state(model)["a.input_scale"] == pytest.approx(largest / span)
    )
    assert model.b.quant_config.input_scale == 0.5


@pytest.mark.parametrize("kind", ["one token repeated", "mostly zeros", "one huge token", "tiny"])
def test_degenerate_inputs_give_a_sound_result(lib, rng, kind):
    x = correlated(rng, 200, K)
    if kind == "one token repeated":
        x[:] = x[0]
    else:
        x[{"mostly zeros": slice(30, None), "one huge token": 0, "tiny": slice(None)}[kind]] *= {
            "mostly zeros": 0,
            "one huge token": 1e6,
            "tiny": 1e-9,
        }[kind]
    original = module(lib, lambda self, x: self.a(x), names="a")
    model, ratio = gain(lib, original, INT4, [lib.tensor(x)], [lib.tensor(x)])
    assert ratio <= 1 and lib.ql.evaluate(model, original, [lib.tensor(random(rng, (99, K)))]).error < 0.2


def test_few_tokens_a_call_add_up(torch_cpu):
    def recurrent(self, x):
        return torch_cpu.lib.stack([self.a(step) for step in x.reshape(-1, 8, K)])

    batches, tests = samples(torch_cpu)
    _, ratio = gain(torch_cpu, module(torch_cpu, recurrent, names="a"), INT4, batches[:1], tests)
    assert ratio < 0.95


def test_padding_is_left_out(lib):
    original, (batches, _) = module(lib, lambda self, x, attention_mask=None: chain(self, x)), samples(lib)
    mask = lib.tensor(np.int64([[1] * 100 + [0] * 50] * 2))
    junk = lib.tensor(np.full((2, 50, K), np.nan, np.float32))
    padded = [{"x": lib.lib.concat([x, junk], 1), "attention_mask": mask} for x in batches]
    models = [lib.ql.quantize_model(copy.deepcopy(original), INT4, calibration=b) for b in (batches, padded)]
    assert same_bytes(lib.state(models[0].a), lib.state(models[1].a))
    plain, masked = (lib.ql.evaluate(models[0], original, b) for b in (batches, padded))
    assert masked.kl == pytest.approx(plain.kl, rel=1e-3)
    assert masked.layers == pytest.approx(plain.layers, rel=1e-3)


def test_a_model_may_write_to_its_inputs(torch_cpu):
    def in_place(self, x):
        return self.b(x.add_(self.a(x)))

    batches, _ = samples(torch_cpu)
    models = [module(torch_cpu, f, names="ab") for f in (in_place, lambda self, x: self.b(x + self.a(x)))]
    states = [torch_cpu.state(torch_cpu.ql.quantize_model(m, INT4, calibration=batches)) for m in models]
    assert same_bytes(*states) and batches[0].equal(samples(torch_cpu)[0][0])


def test_nor_does_it_reach_the_tensors_that_a_batch_nests(lib):
    def in_place(self, given):
        return self.b(self.a(given["streams"][0].add_(given["streams"][1])))

    def added(self, x):
        return self.b(self.a(x + x))

    batches, _ = samples(lib)
    nested = [({"streams": [x, x]},) for x in batches]
    found = lib.ql.quantize_model(module(lib, in_place, names="ab"), INT4, calibration=nested)
    assert same_bytes(lib.array(batches[0]), lib.array(samples(lib)[0][0]))
    expected = lib.ql.quantize_model(module(lib, added, names="ab"), INT4, calibration=batches)
    assert same_bytes(lib.state(found), lib.state(expected))


def test_linears_that_are_never_called_gain_too(torch_cpu):
    def direct(self, x):
        return torch_cpu.nn.functional.linear(x @ self.a.weight.T, self.b.weight, self.b.bias)

    assert gain(torch_cpu, module(torch_cpu, direct, names="ab"), INT4, *samples(torch_cpu))[1] < 0.7
    fused = torch_cpu.nn.TransformerEncoderLayer(K, 4, K, batch_first=True)
    with pytest.warns(UserWarning, match="rounded to nearest: self_attn.out_proj$"):
        torch_cpu.ql.quantize_model(fused, INT4, calibration=samples(torch_cpu)[0])


def spoiled(batches, kit):
    return [*batches, batches[0] * kit.tensor(np.float32([np.nan]))]


def raising(self, x):
    self.b(self.a(x))
    raise KeyError("the model's own")


def interrupting(self, x):
    y = self.b(self.a(x))
    if not vars(self).setdefault("signals", []):
        self.signals.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    return self.c(y)


@pytest.mark.parametrize(
    ("forward", "change", "error", "message"),
    [
        (chain, spoiled, ValueError, "give a an input with NaN"),
        (chain, lambda batches, kit: iter(()), ValueError, "calibration holds no batches"),
        (chain, lambda batches, kit: batches[0], TypeError, "list of batches.*got a Tensor"),
        (chain, lambda batches, kit: [{"y": batches[0]}], TypeError, "unexpected keyword argument 'y'"),
        (raising, lambda batches, kit: batches, KeyError, "the model's own"),
        (interrupting, lambda batches, kit: batches, KeyboardInterrupt, None),
    ],
    ids=["nan", "none", "bare", "keyword", "raises", "interrupted"],
)
def test_a_failure_leaves_the_model_as_it_was(lib, forward, change, error, message):
    model, threads = module(lib, forward), set(threading.enumerate())
    before, batches = lib.state(model), change(samples(lib)[0], lib)
    with pytest.raises(error, match=message):
        lib.ql.quantize_model(model, INT4, calibration=batches, progress=False)
    assert same_bytes(lib.state(model), before) and model.training and "forward" not in vars(model.a)
    assert not [thread for thread in set(threading.enumerate()) - threads if "qlayers" in thread.name]


def test_it_takes_one_pass_and_keeps_no_earlier_activations(torch_cpu):
    kit, seen, most = torch_cpu, [], []

    def deep(self, x):
        for name in "abcdefgh":
            seen.append(weakref.ref(x := x.tanh()))
            most.append(sum(ref() is not None for ref in seen))
            x = self.drop(getattr(self, name)(x))

    model = module(kit, deep, names="abcdefgh")
    model.drop = kit.nn.Dropout(1.0)  # In training it would starve every layer but the first.
    kit.ql.quantize_model(model, INT4, calibration=samples(kit)[0])
    assert len(seen) == 8 * 8 and max(most) <= 2 * 8


def test_evaluate_measures_what_numpy_does(lib):
    original, (batches, _) = (
        module(lib, lambda self, x: {"loss": None, "logits": chain(self, x)}),
        samples(lib),
    )
    model = lib.ql.quantize_model(copy.deepcopy(original), "wint8", overrides={"b": INT4, "c": None})
    result, x = lib.ql.evaluate(model, original, batches), lib.lib.concat(batches)

    def outputs(select):
        return (lib.array(select(one)).astype(np.float64) for one in (original, model))

    exact, found = outputs(lambda one: one(x)["logits"])
    p, q = (np.exp(y) / np.exp(y).sum(-1, keepdims=True) for y in (exact, found))
    assert result.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    assert result.error == pytest.approx(np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=1e-3)
    exact, found = outputs(lambda one: one.b(x))
    assert list(result.layers) == ["b", "a"]
    assert result.layers["b"] == pytest.approx(
        np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=1e-3
    )
    with pytest.raises(ValueError, match="quantized model and then its float original"):
        lib.ql.evaluate(original, model, batches)


def test_a_batch_that_a_layer_cannot_take_is_refused_by_name(lib):
    model, (batches, _) = module(lib, chain), samples(lib)
    with pytest.raises(TypeError, match=r"calibration input of a must be a \w+ tensor, got numpy\.ndarray"):
        lib.ql.quantize_model(model, INT4, calibration=[lib.array(batches[0])])
    with pytest.raises(ValueError, match=r"input of a must have shape \[2, 100, 64\], got \[2, 100, 5\]"):
        lib.ql.quantize_model(model, INT4, calibration=[*batches, batches[0][..., :5]])


def test_padding_is_found_in_sequence_first_activations(torch_cpu):
    def forward(self, x, attention_mask):
        return self.a(x.transpose(0, 1))

    (x, *_), _ = samples(kit := torch_cpu)
    x[0, 60:], mask = np.nan, kit.tensor(np.int64([[1] * 60 + [0] * 40, [1] * 100]))
    model = module(kit, forward, names="a")
    kit.ql.quantize_model(model, "tensor_wise_fp8", calibration=[{"x": x, "attention_mask": mask}])
    assert model.a.quant_config.input_scale == pytest.approx(np.nanmax(abs(kit.array(x))) / 448)


def test_each_batch_has_its_own_attributes_and_the_caller_s_context(lib):
    def keeping(self, x):
        self.kept = self.a(x).tanh() * factor.get()
        return self.c(self.b(x) * self.kept) + x

    (factor := contextvars.ContextVar("factor")).set(1.0)
    batches, _ = samples(lib)
    models = [lib.ql.quantize_model(module(lib, f), INT4, calibration=batches) for f in (keeping, chain)]
    assert same_bytes(*(lib.state(model.c) for model in models))


def test_a_loader_may_reuse_its_memory(lib):
    def loader():
        for x in batches:
            lib.framework.assign(buffer, x)
            yield buffer

    batches, (buffer,) = samples(lib)
    models = [lib.ql.quantize_model(module(lib, chain), INT4, calibration=b) for b in (batches, loader())]
    assert same_bytes(*map(lib.state, models))


def test_a_model_s_choice_of_attention_does_not_outlast_it(torch_cpu):
    def forward(self, x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return chain(self, x)

    torch = torch_cpu.lib
    torch_cpu.ql.quantize_model(module(torch_cpu, forward), INT4, calibration=samples(torch_cpu)[0])
    assert torch.backends.cuda.flash_sdp_enabled()


def test_evaluate_gives_both_models_the_same_noise_and_state(lib):
    def forward(self, x, state):
        state.calls += 1
        return self.a(x * state.calls + lib.lib.randn_like(x))

    original, (x,) = module(lib, forward, names="a"), samples(lib)[1]
    model, state = lib.ql.quantize_model(copy.deepcopy(original), "wint8"), SimpleNamespace(calls=0)
    assert lib.ql.evaluate(model, original, [(x, state)]).error < 0.02 and state.calls == 0


def test_evaluate_takes_our_unquantized_layers_for_the_original(lib):
    linears = list(module(lib, chain).children())
    model, original = (lib.ql.GatedMLP.from_float(*linears, config) for config in ("wint8", None))
    result = lib.ql.evaluate(model, original, samples(lib)[1])
    assert 0 < result.error < 0.03 and result.layers.keys() == {"gate_up_proj", "down_proj"}


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_static_model(paddle_cpu, full_graph):
    kit, (batches, (x,)) = paddle_cpu, samples(paddle_cpu)
    static = kit.lib.jit.to_static(module(kit, chain), full_graph=full_graph, backend=None)
    if full_graph:  # Without it, a call replaces the linears' forward, and they then stay float.
        static(x)
    models = [
        kit.ql.quantize_model(model, INT4, calibration=batches) for model in (static, module(kit, chain))
    ]
    np.testing.assert_allclose(*(kit.array(model(x)) for model in models), atol=1e-5)


def test_what_a_finished_module_keeps_is_not_held_for_each_batch(torch_cpu):
    def keeping(self, x):
        self.kept = self.a(x)
        alive.add(self.kept)
        counts.append(len(alive))
        return x + self.kept

    alive, counts, (batches, _) = weakref.WeakSet(), [], samples(torch_cpu)
    model = torch_cpu.nn.Sequential(*(module(torch_cpu, keeping, names="a") for _ in range(10)))
    torch_cpu.ql.quantize_model(model, INT4, calibration=batches)
    assert 0 < max(counts) <= 10 + 2 * len(batches)


def test_a_batch_may_hold_what_cannot_be_copied(torch_cpu):
    original, (x,) = module(torch_cpu, lambda self, given: self.a(given.x), names="a"), samples(torch_cpu)[1]
    batch = (SimpleNamespace(x=x.requires_grad_() * 2),)
    assert gain(torch_cpu, original, INT4, [batch], [batch])[1] < 1
