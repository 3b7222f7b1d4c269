"""FSDP cannot shard a quantized weight, and says so. It can shard the rest of a model."""

import pytest

torch = pytest.importorskip("torch")
from torch import distributed, nn  # noqa: E402
from torch.distributed import fsdp  # noqa: E402


@pytest.fixture
def model(torch_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch_cpu.ql.quantize_model(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), "wint4", "0")
    distributed.destroy_process_group()


def on_cpu():
    return distributed.init_device_mesh("cpu", (1,))


@pytest.mark.parametrize("use_orig_params", [None, False, True], ids=["fully_shard", "flat", "original"])
def test_it_is_refused(model, use_orig_params):
    with pytest.raises(RuntimeError, match=r"FSDP .* cannot take a quantized layer"):
        if use_orig_params is None:
            fsdp.fully_shard(model[1], mesh=on_cpu())
        else:
            fsdp.FullyShardedDataParallel(model[1], device_id="cpu", use_orig_params=use_orig_params)


def test_the_layers_can_be_left_out(model):
    expected = model(x := torch.randn(3, 64))
    fsdp.fully_shard(model, mesh=on_cpu(), ignored_params=set(model[1].parameters()))
    y = model(x)
    assert torch.equal(y, expected)
    y.sum().backward()
    assert model[0].weight.grad.full_tensor().any()


def test_data_parallel_training(model):
    nn.parallel.DistributedDataParallel(model)(torch.randn(3, 64)).sum().backward()
    assert model[0].weight.grad.any()
