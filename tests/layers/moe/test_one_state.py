"""A call, the state dict and a saved file always mean the same experts, in the same places."""

import copy
import pickle

import numpy as np
import pytest

from tests.checkpoints.files import holder
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture, load

ORDER = [2, 0, 3, 1]
TERM = {"ep_size": 2, "reduce_results": False}


def outputs(mixture, *layers):
    """The sum of the layers' results, for the same inputs every time."""
    kit, rng = mixture.kit, np.random.default_rng(0)
    x, logits = random(rng, (9, mixture.hidden), mixture.dtype), random(rng, (9, mixture.count))
    return sum(np.float32(kit.array(layer(kit.tensor(x), kit.tensor(logits)))) for layer in layers)


@pytest.mark.parametrize("read", ["state dict", "deepcopy"])
@pytest.mark.parametrize("name", ["mxfp4", None])
def test_a_reloaded_part_is_in_the_state_before_any_call(storage_kit, rng, name, read):
    mixture = Mixture(storage_kit, rng, name)
    layer, twin = mixture.layer(), mixture.blank()
    mixture.renew("w3", 1)
    load(layer, "w3", 1, mixture.state("w3", 1))
    storage_kit.load(twin, (copy.deepcopy(layer) if read == "deepcopy" else layer).state_dict())
    mixture.assert_held(twin)


@pytest.mark.parametrize("name", [None, "wint8-g-1"])
def test_log2phy_assigned_after_a_state_dict_needs_a_load(host_kit, rng, name):
    mixture = Mixture(host_kit, rng, name)
    layer = mixture.blank()
    host_kit.load(layer, mixture.layer().state_dict())
    layer.log2phy = ORDER
    with pytest.raises(RuntimeError, match="since log2phy changed"):
        outputs(mixture, layer)
    mixture.check(mixture.fill(layer))


def overwrite_unseen(kit, table, values):
    """As another library would, behind the framework's back."""
    kit.framework.view(table).numpy()[...] = values


def overwrite(kit, table, values):
    table[:] = kit.tensor(np.int64(values))


def test_log2phy_changed_in_place_needs_a_load(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, "wint8-g-1")
    layer = mixture.layer(log2phy=kit.tensor(np.arange(4)))
    overwrite(kit, layer.log2phy, ORDER)
    with pytest.raises(RuntimeError, match="since log2phy changed"):
        outputs(mixture, layer)
    mixture.check(mixture.fill(layer))


def test_a_change_of_log2phy_that_no_call_can_see_waits_for_a_load(host_kit, rng, tmp_path):
    kit, mixture = host_kit, Mixture(host_kit, rng, "wint8-g-1")
    table = kit.tensor(np.arange(4))
    whole, *ranks = (
        mixture.layer(log2phy=table, **place) for place in [{}, *({"ep_rank": r, **TERM} for r in (0, 1))]
    )
    before = outputs(mixture, *ranks)
    overwrite_unseen(kit, table, ORDER)
    assert same_bytes(outputs(mixture, *ranks), before)
    with pytest.raises(ValueError, match=r"cannot be saved: .* since log2phy changed"):
        kit.ql.save_checkpoint(holder(kit, moe=whole), tmp_path)
    for rank, held in zip(ranks, ([1, 3], [0, 2]), strict=True):
        mixture.assert_held(mixture.fill(rank), held)
        mixture.check(rank, expert_map=np.array([e if e in held else -1 for e in range(4)]))


@pytest.mark.gpu
def test_a_captured_graph_follows_a_rebalancing(cuda_kit, rng):
    kit, torch, mixture = cuda_kit, cuda_kit.lib, Mixture(cuda_kit, rng, "wint8-g-1")
    layer, inputs = mixture.layer(log2phy=kit.tensor(np.arange(4))), [*map(kit.tensor, mixture.inputs(9))]
    before, graph = layer(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    overwrite(kit, layer.log2phy, ORDER)
    for _ in range(2):  # The result is the same before the load and after it.
        graph.replay()
        assert torch.equal(y, before)
        mixture.fill(layer)


OTHER_SHARES = {
    "ep": ({"ep_rank": 0, **TERM}, {"ep_rank": 1, **TERM}),
    "tp": ({"tp_rank": 0, "tp_size": 2}, {"tp_rank": 1, "tp_size": 2}),
    "expert_map": ({"expert_map": [0, -1, 1, -1]}, {"expert_map": [1, -1, 0, -1]}),
    "log2phy": ({"log2phy": [0, 1, 2, 3]}, {"log2phy": ORDER}),
}


@pytest.mark.parametrize("name", [None, "wint8-g-1"])
@pytest.mark.parametrize("shares", OTHER_SHARES)
def test_the_state_dict_of_another_share_is_refused(host_kit, rng, name, shares):
    kit, mixture = host_kit, Mixture(host_kit, rng, name)
    first, second = (kit.nn.Sequential(mixture.layer(**share)) for share in OTHER_SHARES[shares])
    for source, target in (first, second), (second, first):
        before = kit.state(target)
        with pytest.raises(
            (RuntimeError, ValueError), match=r"0.w13_weight_format says that it holds .*experts"
        ):
            kit.load(target, source.state_dict())
        assert same_bytes(kit.state(target), before)
        assert tuple(kit.load(target, target.state_dict())) == ([], [])


def test_shares_with_long_names_are_told_apart(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, "nvfp4-static", count=12, hidden=16, inner=16, bias=False)
    first, second = (mixture.layer(log2phy=np.roll(np.arange(12), shift)) for shift in (1, 2))
    kit.load(first, first.state_dict())
    with pytest.raises((RuntimeError, ValueError), match="loads only into the same share"):
        kit.load(second, first.state_dict())


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_state_dict_that_names_no_experts_is_doubted_where_their_order_is_unusual(host_kit, rng):
    mixture = Mixture(host_kit, rng, None)
    with pytest.warns(UserWarning, match="does not say which experts it holds"):
        host_kit.load(mixture.blank(log2phy=ORDER), mixture.layer().state_dict())


def block(mixture, bias, kind, where="parent"):
    """A model that owns the routing bias, as a parameter or a buffer, in one of the usual ways."""
    kit, tensor = mixture.kit, mixture.kit.tensor(bias)
    tensor = kit.framework.parameter(tensor) if kind == "parameter" else tensor
    model = kit.Module()
    owner = kit.Module() if "gate" in where else model

    def own():
        setattr(owner, "bias", tensor) if kind == "parameter" else owner.register_buffer("bias", tensor)
        if owner is not model:
            model.gate = owner

    def attach():
        layer = mixture.layer(e_score_correction_bias=None if where == "assigned" else tensor)
        model.moe = kit.nn.Sequential(layer) if where == "grandparent" else layer

    for step in (attach, own) if "later" in where else (own, attach):
        step()
    if where == "assigned":
        model.moe.e_score_correction_bias = tensor
    return model


def assert_follows(mixture, model, rng):
    """The layer routes with the model's bias as it is now, and with the values that it gets next."""
    kit, owner = mixture.kit, getattr(model, "gate", model)
    layer = model.moe[0] if isinstance(model.moe, kit.nn.Sequential) else model.moe
    assert layer.e_score_correction_bias is owner.bias
    kit.framework.assign(owner.bias, kit.tensor(random(rng, 4)))
    mixture.check(layer, correction=np.float32(kit.array(owner.bias)))


@pytest.mark.parametrize("where", ["parent", "parent later", "gate", "gate later", "grandparent", "assigned"])
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_shared_routing_bias_stays_its_owners(host_kit, rng, kind, where):
    mixture = Mixture(host_kit, rng, None, "float16")
    model = block(mixture, random(rng, 4), kind, where)
    for model in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):  # noqa: B020
        assert_follows(mixture, model.half(), rng)
        model.load_state_dict(
            block(mixture, random(rng, 4, "float16"), kind, where).state_dict(), assign=True
        )
        assert_follows(mixture, model, rng)


def test_a_routing_bias_on_the_meta_device_is_filled_by_assignment(torch_cpu, rng):
    mixture = Mixture(torch_cpu, rng, "wint8-g-1")
    source = block(mixture, random(rng, 4), "parameter", "gate")
    model = copy.deepcopy(source).to("meta")
    model.load_state_dict(source.state_dict(), assign=True)
    assert_follows(mixture, model, rng)


def test_finishing_looks_where_the_routing_bias_is_now(torch_cpu, rng):
    model = block(Mixture(torch_cpu, rng, None), random(rng, 4), "buffer", "gate")
    model.gate.to("meta")
    with pytest.raises(RuntimeError, match="e_score_correction_bias is on the meta device"):
        model.moe.process_weights_after_loading()


@pytest.mark.gpu
def test_a_routing_bias_may_stay_on_its_owners_device(cuda_kit, rng):
    mixture = Mixture(cuda_kit, rng, "wint8-g-1")
    model = block(mixture, random(rng, 4), "buffer", "gate")
    model.gate.cpu()
    model.moe.process_weights_after_loading()
    for _ in range(2):
        assert_follows(mixture, model, rng)


@pytest.mark.parametrize("owned", [False, True])
def test_a_checkpoint_has_the_routing_bias_once(host_kit, rng, tmp_path, owned):
    kit, mixture, bias = host_kit, Mixture(host_kit, rng, "wint8-g-1", "float16"), random(rng, 4, "float16")

    def model(bias):
        if owned:
            return block(mixture, np.float32(bias), "buffer").half()
        return holder(kit, moe=mixture.layer(e_score_correction_bias=kit.tensor(bias)))

    kit.ql.save_checkpoint(model(bias), tmp_path)
    mixture.check(kit.ql.load_checkpoint(model(0 * bias), tmp_path).moe, correction=np.float32(bias))
    assert (tmp_path / "model.safetensors").read_bytes().count(bias.tobytes()) == 1


def test_a_checkpoint_has_the_token_table(host_kit, rng, tmp_path):
    kit, mixture, table = host_kit, Mixture(host_kit, rng, None), np.int32([[1, 2], [3, 0]])
    saved, other = (
        holder(kit, moe=mixture.layer(hash_indices_table=kit.tensor(t))) for t in (table, 0 * table)
    )
    kit.ql.save_checkpoint(saved, tmp_path)
    assert same_bytes(kit.array(kit.ql.load_checkpoint(other, tmp_path).moe.hash_indices_table), table)
    with pytest.raises(ValueError, match="hash_indices_table has no place in the model"):
        kit.ql.load_checkpoint(holder(kit, moe=mixture.blank()), tmp_path)
