"""The configs' interface, their choice of a method, and their registration."""

import configparser
import sys
from importlib.metadata import EntryPoint
from types import ModuleType, SimpleNamespace

import pytest

from qlayers._config import platforms
from qlayers._fastdeploy import settings
from qlayers._framework.protocol import Device
from tests.checks import ROOT
from tests.fastdeploy import layers as fd
from tests.fastdeploy.files import CLASSES, config_for

PACKAGE = "fastdeploy.model_executor.layers.quantization"


@pytest.mark.parametrize("name", CLASSES)
def test_what_fastdeploy_reads(paddle_cpu, name):
    for quantized in (False, True):
        config = config_for(paddle_cpu, name, quantized, quantization=name)
        assert (config.name(), config.is_checkpoint_bf16) == (name, not quantized)
    bounds = config.quant_round_type, config.quant_max_bound, config.quant_min_bound
    assert bounds == ((1, 448, -448) if "fp8" in name else (0, 0, 0))
    assert config.get_quant_method(paddle_cpu.nn.LayerNorm(4)) is None


def test_options(paddle_cpu, monkeypatch):
    ql = paddle_cpu.ql
    monkeypatch.setenv("FLAGS_weight_only_linear_arch", "70")
    config = ql.WeightOnlyConfig.from_config({"algo": "weight_only_int4"})
    assert (config.name(), config.algo, config.weight_only_linear_arch) == (
        "weight_only",
        "weight_only_int4",
        70,
    )
    for kind, options in [
        (ql.WeightOnlyConfig, {"algo": "llm.int8"}),
        (ql.WINT4Config, {"group_size": 48}),
        (ql.BlockWiseFP8Config, {"weight_block_size": [64, 64]}),
        (ql.BlockWiseFP8Config, {"activation_scheme": "static"}),
        (ql.WFP8AFP8Config, {"activation_scheme": "static"}),
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            kind.from_config(options)
    monkeypatch.setenv("FLAGS_weight_only_linear_arch", "sm_80")
    with pytest.raises(ValueError, match="FLAGS_weight_only_linear_arch must be"):
        ql.WINT8Config()


def test_without_the_flag_the_layout_is_the_gpus(monkeypatch):
    monkeypatch.setattr(settings, "device_target", lambda device: platforms.Target("gpu", "sm_86"))
    assert [settings.stored_arch(flag, Device("gpu", 0)) for flag in (None, 70)] == [86, 70]


@pytest.mark.parametrize(
    ("platform", "architecture", "expected"),
    [("cpu", None, "cpu"), ("gpu", "sm_90", "cuda"), ("dcu", None, "triton")]
    + [(platform, None, "framework") for platform in ("xpu", "gcu", "maca")],
)
def test_the_method_follows_the_platform_and_the_layer(
    paddle_cpu, monkeypatch, platform, architecture, expected
):
    from paddle_impl.integrations.fastdeploy import method

    monkeypatch.setattr(type(paddle_cpu.framework), "default_device", lambda _: Device(platform, 0))
    monkeypatch.setattr(method, "device_target", lambda _: platforms.Target(platform, architecture))
    monkeypatch.setitem(platforms._TABLE, (platform, None, "moe"), ("framework",))
    config = paddle_cpu.ql.WINT8Config(True)
    linear, moe = (
        config.get_quant_method(SimpleNamespace(fd_config=fd.settings(config), **attributes))
        for attributes in ({"weight_shape": [64, 64]}, {"moe_intermediate_size": 64})
    )
    assert (type(linear).__name__, linear.method.name) == ("LinearMethod", expected)
    assert (type(moe).__name__, moe.method.name) == ("MoEMethod", "framework")


@pytest.fixture
def modules(monkeypatch):
    """The package that defines the look-up, and a module that has imported it by name."""
    made = [ModuleType(name) for name in (PACKAGE, PACKAGE + ".mix_quant")]
    for module in made:
        module.get_quantization_config = str.upper
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return made


def test_registration(paddle_cpu, modules):
    def found():
        names = "wint4", "wfp8afp8", "tensor_wise_fp8", "kvcache"
        first, second = ([module.get_quantization_config(name) for name in names] for module in modules)
        assert first == second
        return first

    ql = paddle_cpu.ql
    ql.register_fastdeploy()
    assert found() == [ql.WINT4Config, ql.WFP8AFP8Config, "TENSOR_WISE_FP8", "KVCACHE"]
    with pytest.raises(ValueError, match="no FastDeploy config 'kvcache'"):
        ql.register_fastdeploy(["wint8", "kvcache"])
    ql.register_fastdeploy("tensor_wise_fp8")
    assert found() == ["WINT4", "WFP8AFP8", ql.TensorWiseFP8Config, "KVCACHE"]


def test_registration_without_fastdeploy(paddle_cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, PACKAGE, None)
    with pytest.raises(ImportError, match="needs PaddlePaddle's FastDeploy 2"):
        paddle_cpu.ql.register_fastdeploy()


def test_the_plugin_waits_to_be_asked(paddle_cpu, modules, monkeypatch):
    group, metadata = "fastdeploy.model_register_plugins", configparser.ConfigParser()
    metadata.read(ROOT / "setup.cfg")
    plugin = EntryPoint(*metadata["options.entry_points"][group].strip().split(" = "), group).load()
    for chosen, expected in [("", "WINT8"), ("other", "WINT8"), ("other,qlayers", paddle_cpu.ql.WINT8Config)]:
        monkeypatch.setenv("FD_PLUGINS", chosen)
        plugin()
        assert modules[0].get_quantization_config("wint8") == expected
