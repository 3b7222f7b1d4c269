"""Reading a layer's state changes nothing that another thread could see."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kits import same_bytes
from tests.layers.saved import WHOLE, Zoo, random


def meanwhile(read, other):
    """Runs `other` in a second thread each time that `read` enters a function of the framework's module."""
    with ThreadPoolExecutor(1) as pool:
        results = []

        def interrupt(frame, event, _):
            if event == "call" and "state_dict" in frame.f_code.co_name:
                results.append(pool.submit(other))
                results[-1].exception()

        sys.setprofile(interrupt)
        try:
            read()
        finally:
            sys.setprofile(None)
        return [future.result() for future in results]


@pytest.mark.parametrize("reader", ["state_dict", "save_checkpoint"])
def test_a_state_dict_and_a_call_while_another_thread_reads(host_kit, reader, tmp_path):
    zoo = Zoo(host_kit.name)
    model = zoo.loaded({name: WHOLE[name] for name in ("merged", "mot", "moe")})

    def everything():
        return host_kit.state(model) | {name: zoo.output(layer) for name, layer in model.items()}

    read = model.state_dict if reader == "state_dict" else lambda: zoo.ql.save_checkpoint(model, tmp_path)
    expected, seen = everything(), meanwhile(read, everything)
    assert len(seen) > len(model) and all(same_bytes(one, expected) for one in seen)


def test_threads_that_meet_at_a_reloaded_part_all_get_it(host_kit):
    zoo, interval = Zoo(host_kit.name), sys.getswitchinterval()
    layer = zoo.loaded({"merged": WHOLE["merged"]})["merged"]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for seed in range(10):
                layer.weight.weight_loader(layer.weight, zoo.weight(random(4, 64, seed=seed)), 1)
                states = list(pool.map(host_kit.state, [layer] * 4))
                assert all(same_bytes(state, host_kit.state(layer)) for state in states)
    finally:
        sys.setswitchinterval(interval)
