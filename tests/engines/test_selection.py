"""Which method a layer gets, on devices that are only named or are stood in for."""

import sys
import warnings
from types import SimpleNamespace

import pytest

import qlayers
from qlayers import register_method, select_method
from qlayers._config import platforms
from qlayers._config.schemes import SCHEMES
from qlayers._engines import selection
from qlayers._framework.protocol import Device
from shared_kernels.backend import Matrix
from shared_kernels.formats import INT8, WHOLE, Format
from shared_kernels.gpu import driver
from tests.checks import run_python
from tests.kits import random


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.delenv("QLAYERS_METHOD", raising=False)
    monkeypatch.setattr(platforms, "_TABLE", dict(platforms._TABLE))
    monkeypatch.setattr(selection, "_warned", set())
    caches = selection._first_that_serves, selection._obstacle, selection._backend
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def engine_on(monkeypatch, torch_cpu):
    """Makes engines for devices that are not there, with a Triton that rejects Hygon's."""
    triton = SimpleNamespace(
        rejection=lambda platform, name: f"Triton has no {name}" if platform == "dcu" else None,
        TritonBackend=lambda platform, index: SimpleNamespace(prepack=None, has_dense_gate=False),
    )
    monkeypatch.setitem(sys.modules, "shared_kernels.triton.backend", triton)
    monkeypatch.setattr(selection, "find_spec", lambda name: True)
    monkeypatch.setattr(selection, "_target", selection._target.__wrapped__)

    def make(platform, architecture, number=0, forced=None):
        def ask_driver(device):
            if isinstance(architecture, Exception):
                raise architecture
            return architecture

        monkeypatch.setattr(selection, "_architecture", ask_driver)
        matrix = Matrix(Format(INT8, (1, WHOLE), "float32"), 8, 64)
        return selection.make_engine(torch_cpu.framework, Device(platform, number), matrix, None, forced)

    return make


@pytest.mark.parametrize(
    ("platform", "name"),
    [("cpu", "cpu"), ("gpu", "cuda"), ("CUDA", "cuda"), ("rocm", "triton"), ("dcu", "triton")]
    + [(other, "framework") for other in ("xpu", "gcu", "maca", "metax_gpu", "npu", "mps")],
)
def test_every_scheme_has_a_method(platform, name):
    for scheme in SCHEMES:
        for layer in ("linear", "mot", "moe"):
            method = select_method(scheme, platform=platform, layer=layer)
            fused = layer == "linear" and f"{platform} {scheme}" in ("xpu wint8", "mps wint8", "mps wint4")
            assert method.name == ("native" if fused else name)
            assert ("slower" in method.reason) == (method.name == "framework")
    assert select_method(None, platform).name == "unquantized"


def test_selecting_needs_no_package_for_the_device():
    code = "import qlayers; print(*(qlayers.select_method('fp8', p).name for p in ('gpu', 'dcu', 'xpu')))"
    blocked = ["torch", "paddle", "cuda", "triton", "numba"]
    assert run_python(code, blocked).split() == ["cuda", "triton", "framework"]


@pytest.mark.parametrize(
    ("scheme", "options", "architecture", "phrase"),
    [
        ("wint4", {}, None, "sm_90: mma.sync up to 4 tokens and wgmma above"),
        ("wint4", {}, 80, "sm_80: mma.sync, and for many tokens the framework's matmul"),
        *[(scheme, {}, 90, "8-bit") for scheme in ("tensor_wise_fp8", "fp8", "block_wise_fp8", "w8a8")],
        ("wint8", {"activations": "int8"}, 90, "8-bit"),
        ("wint8", {"activations": "int8", "symmetric": False}, 90, "kept in 16 bits"),
        ("wint8", {"activations": "int8", "group_size": 128}, 90, "kept in 16 bits"),
        ("wint8", {"activations": "fp8"}, 90, "kept in 16 bits"),
        ("fp8", {}, "sm_89", "mma.sync on the 8-bit"),
        ("fp8", {}, "sm_80", "kept in 16 bits"),
        ("nvfp4", {"activations": "nvfp4"}, 90, "kept in 16 bits"),
        ("mxfp8", {}, 90, "kept in 16 bits"),
    ],
)
def test_cuda_names_its_path(scheme, options, architecture, phrase):
    method = select_method(qlayers.get_config(scheme, **options), "gpu", architecture=architecture)
    assert method.name == "cuda" and phrase in method.reason


def test_an_old_gpu_is_passed_on(engine_on):
    method = select_method("wint4", "gpu", architecture=75)
    assert method.name == "triton" and "sm_80 or later, not sm_75" in method.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"platform": "xpu", "method": "cuda"}, "cuda cannot serve: it runs on gpu, not on xpu"),
        ({"platform": "cpu", "method": "triton"}, "not on cpu"),
        ({"platform": "gpu", "method": "cuda", "architecture": 70}, "sm_80 or later"),
        (
            {"platform": "gpu", "method": "marlin"},
            "one of cpu, cuda, triton, native, framework, got 'marlin'",
        ),
        ({"platform": "gpu", "layer": "conv"}, "one of linear, mot, moe"),
        ({"platform": "gpu", "architecture": "gfx942"}, "looks like 'sm_90'"),
        ({"platform": "xpu", "architecture": 90}, "not xpu"),
        ({"platform": "gpu:0"}, "got 'gpu:0'"),
    ],
)
def test_what_cannot_be_selected(arguments, message):
    with pytest.raises(ValueError, match=message):
        select_method("wint4", **arguments)


def test_the_variable_forces_and_the_argument_wins(cpu_kit, rng, monkeypatch):
    linear, from_float = cpu_kit.float_linear(random(rng, (8, 64))), cpu_kit.ql.Linear.from_float
    monkeypatch.setenv("QLAYERS_METHOD", "framework")
    forced = from_float(linear, "wint8").method
    assert forced.name == "framework" and "QLAYERS_METHOD" in forced.reason
    assert from_float(linear, "wint8", method="cpu").method.name == "cpu"

    monkeypatch.setenv("QLAYERS_METHOD", "triton")
    waiting = from_float(linear, "wint8").method
    assert waiting.name == "cpu" and "QLAYERS_METHOD=triton" in waiting.reason
    assert select_method("wint8", "gpu").name == "triton"
    with pytest.raises(ValueError, match=r"not on xpu .*QLAYERS_METHOD"):
        select_method("wint8", "xpu")

    monkeypatch.setenv("QLAYERS_METHOD", "fastest")
    with pytest.raises(ValueError, match="QLAYERS_METHOD must be one of"):
        from_float(linear, "wint8")


def test_the_narrowest_row_wins(torch_cpu, rng):
    register_method("gpu", "triton", scheme="fp8")
    register_method("gpu", ["framework"], layer="moe")
    assert select_method("wfp8afp8", "gpu", layer="moe").name == "triton"
    assert select_method("wint4", "gpu", layer="moe").name == "framework"
    assert select_method("wint4", "gpu").name == "cuda"
    register_method("cpu", "framework", scheme="wint4")
    layers = [torch_cpu.layer(random(rng, (8, 64)), scheme) for scheme in ("wint4", "wint8")]
    assert [layer.method.name for layer in layers] == ["framework", "cpu"]


@pytest.mark.parametrize(
    ("methods", "options"),
    [
        ([], {}),
        ("cuda", {}),
        ("mine", {}),
        ("framework", {"scheme": "int3"}),
        ("framework", {"layer": "rnn"}),
    ],
)
def test_a_bad_row_is_refused(methods, options):
    with pytest.raises(ValueError, match=r"got|not on npu"):
        register_method("npu", methods, **options)


def test_a_rejected_dcu_falls_back_with_one_warning(engine_on):
    with pytest.warns(RuntimeWarning, match="falls back to framework.*no gfx936") as caught:
        methods = [engine_on("dcu", "gfx936", number).method for number in (0, 0, 1)]
    assert len(caught) == 1 and all(m.name == "framework" and "no gfx936" in m.reason for m in methods)
    assert select_method("wint8", "dcu", architecture="gfx936") == methods[0]
    with pytest.raises(ValueError, match="no gfx936"):
        engine_on("dcu", "gfx936", forced="triton")


def test_missing_software_falls_back(engine_on, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(RuntimeWarning, match="NVRTC.*`cuda`"):
        assert engine_on("gpu", "sm_90").method.name == "triton"
    with pytest.warns(RuntimeWarning, match="no HIP library"):
        assert engine_on("rocm", OSError("no HIP library")).method.name == "framework"
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.warns(RuntimeWarning, match="Triton is not installed"):
        assert engine_on("rocm", "gfx942").method.name == "framework"


@pytest.mark.parametrize(
    ("architecture", "driver_version", "phrase"),
    [("sm_990", 99000, "too old for sm_990"), ("sm_90", 11080, "too new for a CUDA 11 driver")],
)
def test_an_nvrtc_that_does_not_fit_falls_back(engine_on, monkeypatch, architecture, driver_version, phrase):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(driver, "fetch", lambda name, kind: {"cuDriverGetVersion": driver_version}[name])
    with pytest.warns(RuntimeWarning, match=f"falls back to triton.*NVRTC .* {phrase}"):
        assert phrase in engine_on("gpu", architecture).method.reason


def test_a_first_choice_is_quiet(engine_on):
    with warnings.catch_warnings(action="error"):
        assert engine_on("rocm", "gfx942").method.name == "triton"
        assert engine_on("npu", None).method.name == "framework"


@pytest.mark.parametrize(
    ("kind", "build", "gfx", "platform"),
    [
        ("cuda", None, None, "gpu"),
        ("cuda", "hip", "gfx942:sramecc+:xnack-", "rocm"),
        ("cuda", "hip", "gfx936:sramecc+:xnack-", "dcu"),
        ("cuda", "maca", None, "maca"),
        ("xpu", None, None, "intel_xpu"),
        ("mps", None, None, "mps"),
    ],
)
def test_torch_devices(torch_cpu, monkeypatch, kind, build, gfx, platform):
    from torch_impl import framework

    torch = torch_cpu.lib
    for name in ("hip", "maca"):
        monkeypatch.setattr(torch.version, name, "1.0" if name == build else None, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(gcnArchName=gfx))
    device = framework._device.__wrapped__(torch.device(kind, 1))
    assert device == Device(platform, 1) and framework._native(device) == torch.device(kind, 1)


@pytest.mark.parametrize(
    ("kind", "detail", "platform"),
    [
        ("gpu", None, "gpu"),
        ("gpu", "gfx928", "dcu"),
        ("gpu", "gfx90a", "rocm"),
        ("xpu", None, "xpu"),
        ("custom", "gcu", "gcu"),
        ("custom", "npu", "npu"),
        ("custom", "metax_gpu", "maca"),
    ],
)
def test_paddle_places(paddle_cpu, monkeypatch, kind, detail, platform):
    from paddle_impl import framework

    monkeypatch.setattr(paddle_cpu.lib, "is_compiled_with_rocm", lambda: detail is not None)
    monkeypatch.setattr(framework, "device_target", lambda device: SimpleNamespace(architecture=detail))
    monkeypatch.setattr(framework, "_gpu", framework._gpu.__wrapped__)
    calls = dict.fromkeys(["is_gpu_place", "is_xpu_place", "is_custom_place"], bool)
    calls |= {f"is_{kind}_place": lambda: True, f"{kind}_device_id": lambda: 1}
    place = SimpleNamespace(**calls, custom_device_type=lambda: detail)
    assert paddle_cpu.framework.device(SimpleNamespace(place=place)) == Device(platform, 1)


def test_the_meta_device_is_refused(torch_cpu):
    with pytest.raises(ValueError, match="a meta tensor has no values"):
        torch_cpu.ql.Linear.from_float(torch_cpu.nn.Linear(64, 8, device="meta"), "wint8")
