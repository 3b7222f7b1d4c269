"""What only a GPU shows: graphs, and what a routed call launches."""

import pytest

from shared_kernels.gpu.launcher import Kernel
from tests.checks import CONFIGS
from tests.kits import random
from tests.layers.mot.pairs import K, N, assert_routes, build, fill, loaded, split
from tests.layers.parallel.loads import act_order, load
from tests.ops.reference import Expert
from tests.ops.test_gpu import captured

pytestmark = pytest.mark.gpu


def assert_replays(kit, rng, layer, reload):
    experts = reload()
    operands = [kit.tensor(array) for array in (random(rng, (90, K), "bfloat16"), *split(rng, 90, 7))]
    graph, y = captured(kit.lib, lambda: layer(*operands))
    for reloads in False, True, False:
        experts = reload() if reloads else experts
        x, lists = random(rng, (90, K), "bfloat16"), split(rng, 90, 7)
        for tensor, array in zip(operands, (x, *lists), strict=True):
            tensor.copy_(kit.tensor(array))
        graph.replay()
        assert_routes(kit, rng, layer, experts, x, lists, y)


@pytest.mark.parametrize("name", [None, "wint4-g128", "static"])
def test_replay_with_other_indices_and_after_a_reload(torch_gpu, rng, name):
    layer = build(torch_gpu, "", K, N, True, True, quant_config=CONFIGS.get(name), params_dtype="bfloat16")
    assert_replays(torch_gpu, rng, layer, lambda: fill(torch_gpu, rng, layer, name))


def test_replay_after_the_column_orders_change(cuda_kit, rng):
    config = CONFIGS["wint4-g32-zeros"]
    layer = build(cuda_kit, "", K, N, quant_config=config, params_dtype="bfloat16", act_order=True)

    def reload(expert):
        state, values = act_order(cuda_kit, rng, N, K, config, "bfloat16")
        load(expert, state)
        return Expert(values)

    assert_replays(cuda_kit, rng, layer, lambda: [reload(layer), reload(layer.gen_exp)])


@pytest.mark.parametrize(("name", "quantizes"), [(None, 0), ("wint4-g128", 0), ("wfp8afp8", 1)])
def test_a_routed_call_launches_nothing_else(cuda_kit, rng, monkeypatch, name, quantizes):
    kit, (layer, _) = cuda_kit, loaded(cuda_kit, rng, name, "bfloat16")
    operands = [kit.tensor(array) for array in (random(rng, (11, K), "bfloat16"), *split(rng))]
    layer(*operands)
    launch, names = Kernel.__call__, []
    monkeypatch.setattr(Kernel, "__call__", lambda self, *a: names.append(self._name) or launch(self, *a))
    monkeypatch.setattr(type(kit.framework), "empty", type(kit.framework).empty.unpoisoned)
    with kit.lib.profiler.profile(activities=[kit.lib.profiler.ProfilerActivity.CPU]) as profile:
        layer(*operands)
    assert [name.partition("_")[0] for name in names] == ["assign", *["quantize"] * quantizes, "gemm"]
    ops = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert ops <= {"aten::empty", "aten::detach"} and "aten::empty" in ops
