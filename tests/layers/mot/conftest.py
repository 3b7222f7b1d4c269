import pytest

from tests.conftest import CPU_KITS, GPU_KITS, make_kit


@pytest.fixture(params=[k for k in CPU_KITS + GPU_KITS if k.id.endswith(("torch", "paddle", "cuda"))])
def layer_kit(request, monkeypatch):
    """Each framework and device with its usual method. tests/mapping has every method's product."""
    return make_kit(*request.param, monkeypatch)
