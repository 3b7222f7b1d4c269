import json

import pytest

from qlayers import get_config, register_scheme
from tests.kits import random


def test_defaults():
    assert (get_config("wint4").group_size, get_config("wint8").group_size) == (128, -1)
    assert get_config("wint4").symmetric and get_config(None) is None


def test_every_spelling_gives_the_same_config():
    config = get_config("wint4", group_size=64, symmetric=False)
    assert config == get_config("WINT4", group_size=64, symmetric=False, activations=None)
    assert config == get_config(json.loads(json.dumps(config.to_dict())))
    assert config == get_config(get_config({"name": "wint4", "group_size": 64}), symmetric=False)


@pytest.mark.parametrize(
    "config, options, message",
    [
        ("wint3", {}, "unknown scheme 'wint3'; the schemes are wint8, wint4"),
        ("wint4", {"group_size": 48}, "group_size 128 or 32 or 64 or -1, not 48"),
        ("wint4", {"group_size": 64.0}, "not 64.0"),
        ("wint4", {"symmetric": "false"}, "True or False"),
        ("wint4", {"groupsize": 64}, "unknown option 'groupsize'"),
        ("wint4", {"activations": "int3"}, "'int3'"),
        ({"group_size": 64}, {}, 'needs a "name"'),
        (None, {"group_size": 64}, "no options"),
    ],
)
def test_bad_configs(config, options, message):
    with pytest.raises(ValueError, match=message):
        get_config(config, **options)


def test_a_registered_name_works_wherever_a_config_does(cpu_kit, rng, monkeypatch):
    monkeypatch.setattr("qlayers._config.config._registered", {})
    config = register_scheme("Mine", "wint4", group_size=32, activations="fp8")
    assert get_config("mine") == config == get_config(config.to_dict())
    assert get_config({"name": "MINE", "symmetric": False}).group_size == 32
    assert cpu_kit.layer(random(rng, (8, 64)), "mine").quant_config == config
    for taken in ("mine", "wint8", "fp8"):
        with pytest.raises(ValueError, match="is taken"):
            register_scheme(taken, "mxfp4")
    assert get_config("mine") == config
