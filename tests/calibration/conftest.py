import pytest


@pytest.fixture(params=["torch_cpu", "paddle_cpu", pytest.param("cuda_kit", marks=pytest.mark.gpu)])
def lib(request):
    return request.getfixturevalue(request.param)
