"""What only a GPU shows: graphs, launches and moves."""

import numpy as np
import pytest

from shared_kernels.cuda import grouping
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import Routing
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture
from tests.ops import reference
from tests.ops.test_gpu import captured

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [None, "wint4-g128", "block_wise_fp8", "static"])
def test_a_graph_replays_with_other_routing_and_after_a_reload(torch_gpu, rng, name):
    kit, mixture = torch_gpu, Mixture(torch_gpu, rng, name)
    layer, inputs = mixture.fill(mixture.blank()), [*map(kit.tensor, mixture.inputs(9))]
    graph, y = captured(kit.lib, lambda: layer(*inputs))
    for favoured, reload in ([], None), ([0, 3], None), ([], "loaders"), ([1], "state dict"):
        if reload:
            for key in mixture.floats:
                mixture.renew(*key)
            target = mixture.fill(layer if reload == "loaders" else mixture.blank())
            if target is not layer:
                layer.load_state_dict(target.state_dict())
        x, logits = mixture.inputs(9)
        logits[:, favoured] += 9
        for tensor, array in zip(inputs, (x, logits), strict=True):
            tensor.copy_(kit.tensor(array))
        graph.replay()
        ids, weights, _ = reference.route(logits, Routing(2, True))
        reference.assert_within(kit.array(y), *mixture.expected(layer, x, ids, weights))


def test_the_rare_options_can_be_captured(cuda_kit, rng):
    kit, mixture = cuda_kit, Mixture(cuda_kit, rng, "wint4-g128")
    table, tokens = kit.tensor(rng.integers(0, 4, (20, 2))), kit.tensor(np.arange(9))
    copies = {"num_redundant_experts": 1, "log2phy": [[0, 4], [1, 1], [2, 2], [3, 3]]}
    for options in {"hash_indices_table": table, **copies}, {"enable_force_load_balance": True}:
        layer, (x, logits) = mixture.layer(**options), map(kit.tensor, mixture.inputs(9))
        graph, y = captured(kit.lib, lambda: layer(x, logits, input_ids=tokens))  # noqa: B023
        tokens += 3
        logits.neg_()
        graph.replay()
        assert same_bytes(kit.array(y), kit.array(layer(x, logits, input_ids=tokens)))


@pytest.mark.parametrize(("name", "quantizes"), [(None, 0), ("wint4-g128", 0), ("block_wise_fp8", 1)])
def test_cuda_launches_nothing_else(cuda_kit, rng, monkeypatch, name, quantizes):
    kit, mixture = cuda_kit, Mixture(cuda_kit, rng, name, hidden=256, inner=128)
    layer = mixture.layer(e_score_correction_bias=kit.tensor(random(rng, 4)))
    x, logits = kit.tensor(mixture.inputs(1)[0]), kit.tensor(random(rng, (1, 4), "bfloat16"))
    layer(x, logits)
    launch, names = Kernel.__call__, []
    monkeypatch.setattr(Kernel, "__call__", lambda self, *a: names.append(self._name) or launch(self, *a))
    for method in "clear", "copy":
        monkeypatch.setattr(type(kit.framework), method, None)
    for op in "scope", "cast":
        monkeypatch.setattr(kit.framework.ops, op, None)
    layer(x, logits)
    assert [name.partition("_")[0] for name in names] == [
        "group",
        "gemm",
        *["quantize"] * quantizes,
        "gemm",
        "combine",
    ]


@pytest.mark.parametrize("name", ["wfp8afp8", "block_wise_fp8", "mxfp8", "e2m3-a6", "w4a8", "nvfp4-a4"])
def test_sharing_a_launch_changes_no_bit(cuda_kit, rng, monkeypatch, name):
    """One launch routes, groups and quantizes. With more tokens it does the last two."""
    kit, mixture = cuda_kit, Mixture(cuda_kit, rng, name, hidden=1184)
    layer, batches = mixture.layer(), [mixture.inputs(tokens) for tokens in (1, 19, 300)]
    batches[1][0][3, 5] = np.nan

    def results():
        # The last x has strides that the quantizer reads an item at a time.
        xs = [kit.tensor(x) for x, _ in batches[:-1]] + [kit.tensor(batches[-1][0].T).T]
        return [kit.array(layer(x, kit.tensor(logits))) for x, (_, logits) in zip(xs, batches, strict=True)]

    mixture.check(layer, 19)
    shared = results()
    monkeypatch.setattr(grouping, "_MOST_JOINT_EXPERTS", 0)
    assert all(map(same_bytes, shared, results()))


@pytest.mark.parametrize("name", [None, "wint4-g128", "block_wise_fp8"])
def test_moves_keep_every_value(cuda_kit, rng, name):
    kit, mixture, bias = cuda_kit, Mixture(cuda_kit, rng, name), random(rng, 4, scale=0.1)
    layer = mixture.layer(e_score_correction_bias=kit.tensor(bias), expert_map=[3, 2, 1, 0])
    state, names = kit.state(layer), [name for name, _ in layer.named_parameters()]
    layer.cpu().process_weights_after_loading()
    assert layer.method.name == "cpu" and same_bytes(kit.state(layer), state)
    assert [name for name, _ in layer.named_parameters()] == names
    mixture.check(layer.cuda(), correction=bias)
    assert layer.method.name == "cuda" and same_bytes(kit.state(layer), state)
