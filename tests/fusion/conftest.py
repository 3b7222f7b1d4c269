import pytest

from tests.conftest import make_kit
from tests.fusion.standins import with_fused_kernels
from tests.kits import PaddleKit, TorchKit

TORCH = [
    pytest.param((TorchKit, "cpu"), id="torch"),
    pytest.param((TorchKit, "cuda"), id="torch-gpu", marks=pytest.mark.gpu),
]


def _fusing_kit(request, monkeypatch):
    kit = make_kit(*request.param, None, monkeypatch)
    if kit.on_gpu and kit.lib.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs take in fewer steps")
    return with_fused_kernels(kit, monkeypatch)


@pytest.fixture(params=[*TORCH, pytest.param((PaddleKit, "cpu"), id="paddle")])
def fusing_kit(request, monkeypatch):
    return _fusing_kit(request, monkeypatch)


@pytest.fixture(params=TORCH)
def fusing_torch_kit(request, monkeypatch):
    return _fusing_kit(request, monkeypatch)
