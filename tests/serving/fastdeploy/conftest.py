from functools import cache

import pytest

from tests.serving import models
from tests.serving.fastdeploy import harness
from tests.serving.offline import scratch


@pytest.fixture(autouse=True)
def ql():
    harness.start()
    import qlayers.paddle

    yield qlayers.paddle
    qlayers.paddle.register_fastdeploy(layers="all")


@cache
def float_folder(kind, layout="torch", seed=0, **options):
    fused = layout == "paddle"
    return models.write(scratch(), kind, models.tensors(kind, fused, seed), layout=layout, **options)


def float_logits(kind, arrays, **options):
    """Of stock FastDeploy's float model with these weights."""
    model = harness.load(models.write(scratch(), kind, arrays, **options))
    assert not schemes(model)
    return harness.logits(model)


def weights(folder):
    from fastdeploy.model_executor.load_weight_utils import get_weight_iterator

    return get_weight_iterator(str(folder))


def schemes(model):
    """By path, for the layers that qlayers serves."""
    served = {path: layer for path, layer in model.named_sublayers() if hasattr(layer, "quantized")}
    return {path: layer.quantized.quant_config for path, layer in served.items()}
