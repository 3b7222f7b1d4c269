"""Adapters train on frozen layers."""

import numpy as np
import pytest

from tests.compilers.cases import CASES, first
from tests.kits import random, same_bytes


def test_a_lora_adapter_trains_through_a_frozen_layer(cpu_kit, rng):
    """The adapter is on the first layer, so its gradients must pass through the second."""
    kit, (width, rank) = cpu_kit, (32, 2)
    lower, upper = (kit.layer(random(rng, (width, width), scale=width**-0.5), "wint8") for _ in range(2))
    x, frozen = kit.tensor(random(rng, (64, width))), [kit.state(lower), kit.state(upper)]
    change = random(rng, (width, rank), scale=0.2) @ random(rng, (rank, width), scale=0.2)
    target = upper(lower(x) + x @ kit.tensor(change))

    down = kit.float_linear(random(rng, (rank, width), scale=width**-0.5))
    up = kit.float_linear(np.zeros((width, rank), np.float32))
    parameters = [down.weight, up.weight]
    if kit.name == "torch":
        optimizer = kit.lib.optim.Adam(parameters, 0.03)
    else:
        optimizer = kit.lib.optimizer.Adam(0.03, parameters=parameters)
    losses = []
    for _ in range(80):
        loss = ((upper(lower(x) + up(down(x))) - target) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad() if kit.name == "torch" else optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 50
    assert all(
        same_bytes(kit.state(layer), state) for layer, state in zip((lower, upper), frozen, strict=True)
    )


@pytest.mark.parametrize("name", CASES)
def test_backward_after_a_reload_is_refused(cpu_kit, rng, name):
    kit = cpu_kit
    case, other = (CASES[name](kit, rng, "float32") for _ in range(2))
    x, *rest = case.inputs(kit, rng, 9)
    y = first(case.layer(leaf := kit.trainable(kit.array(x)), *rest))
    kit.load(case.layer, other.layer.state_dict())
    with pytest.raises((RuntimeError, OSError), match="modified by an inplace operation"):
        y.sum().backward()
    first(case.layer(leaf, *rest)).sum().backward()
    assert kit.array(leaf.grad).any()
