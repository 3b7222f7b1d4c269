"""After any sequence of changes, a layer's outputs, state dict and saved file mean the same weights."""

import copy
import pickle

import numpy as np
import pytest

from qlayers._config.config import weight_format
from qlayers._weight.holder import WeightHolder
from tests import reference
from tests.checkpoints.files import holder
from tests.checks import CONFIGS, DTYPES, cpu_quantize
from tests.kits import same_bytes

K, STEPS = 64, 4
RANK = {"tp_rank": 1, "tp_size": 2}
TERM = {"reduce_results": False}
ONE, MERGED, QKV = {None: 16}, {0: 16, 1: 8}, {"q": 16, "k": 8, "v": 8}
# A class, its sizes, the rows of each of its parts, and its options.
LAYERS = {
    "linear": ("Linear", (), ONE, {}),
    "replicated": ("ReplicatedLinear", (K, 16, True), ONE, {}),
    "column": ("ColumnParallelLinear", (K, 16, True), ONE, {}),
    "row": ("RowParallelLinear", (K, 16, True), ONE, {}),
    "merged": ("MergedColumnParallelLinear", (K, [16, 8], True), MERGED, {}),
    "qkv": ("QKVParallelLinear", (K, 8, 2, 1, True), QKV, {}),
    "qkv-rank": ("QKVParallelLinear", (K, 8, 2, 1, True), QKV, RANK),
    "mot": ("MoTLinear", (K, 16, True, True), ONE, {}),
    "mot-row": ("MoTRowParallelLinear", (K, 16, True, True), ONE, {}),
    "mot-merged": ("MoTMergedColumnParallelLinear", (K, [16, 8], True, True), MERGED, {}),
    "mot-qkv": ("MoTQKVParallelLinear", (K, 8, 2, 1, True, True), QKV, {}),
    "moe": ("FusedMoE", (2, 2, K, K), dict.fromkeys(["w1", "w3", "w2"], K), {}),
    "moe-copies": (
        "FusedMoE",
        (2, 2, K, K),
        dict.fromkeys(["w1", "w3", "w2"], K),
        {"log2phy": [[2, 1], [0, 0]], "num_redundant_experts": 1},
    ),
    "moe-rank": ("FusedMoE", (2, 2, K, K), dict.fromkeys(["w1", "w3", "w2"], K), RANK | TERM),
}


class History:
    """A layer, and beside it the floats that each of its parts was last given."""

    def __init__(self, kit, rng, case, config, folder):
        self.kit, self.rng, self.config, self.folder, self.dtype = kit, rng, config, folder, "bfloat16"
        self.kind, self.sizes, self.rows, self.options = LAYERS[case]
        self.is_moe, self.is_mot = self.kind == "FusedMoE", self.kind.startswith("MoT")
        experts = range(2 if self.is_moe or self.is_mot else 1)
        self.floats = dict.fromkeys((expert, part) for expert in experts for part in self.rows)
        self.renew(self.floats)
        self.layer = self.fresh()

    def random(self, *shape):
        """Every float dtype holds these exactly, so a cast loses nothing."""
        return (self.rng.integers(-100, 101, shape) / 512).astype(reference.dtype("bfloat16"))

    def renew(self, keys):
        for key in keys:
            self.floats[key] = self.random(self.rows[key[1]], K), self.random(self.rows[key[1]])

    def blank(self):
        kit = self.kit
        if self.kind == "Linear":
            return kit.cast(kit.layer(0 * self.floats[0, None][0], self.config, self.random(16)), self.dtype)
        options = {"quant_config": self.config, "params_dtype": self.dtype, "device": kit.device}
        options |= {"has_bias": True} if self.is_moe else {"return_bias": False}
        return getattr(kit.ql, self.kind)(*self.sizes, **options, **self.options)

    def fresh(self):
        """A layer with no history that holds the same."""
        if self.kind == "Linear":
            weight, bias = self.floats[0, None]
            return self.kit.cast(self.kit.layer(weight, self.config, bias), self.dtype)
        layer = self.blank()
        self.fill(layer, self.floats, as_floats=False)
        return layer

    def fill(self, layer, keys, as_floats):
        kit = self.kit
        for expert, part in keys:
            weight, bias = kit.weight(self.floats[expert, part][0]), self.floats[expert, part][1]
            state = {"weight": weight} if as_floats else kit.ql.quantize(weight, self.config).state_dict()
            for name in self.rng.permutation([*state, "bias"]):
                if self.is_moe:
                    parameter, where = (
                        getattr(layer, f"{'w2' if part == 'w2' else 'w13'}_{name}"),
                        ("", part, expert),
                    )
                else:
                    parameter, where = getattr(layer.gen_exp if expert else layer, name), (part,)
                parameter.weight_loader(parameter, state.get(name, bias), *where)

    # The steps

    def load(self):
        self.reload(list(self.floats))

    def reload_some(self):
        keys = list(self.floats)
        self.reload([keys[index] for index in self.rng.choice(len(keys), self.rng.integers(1, 3))])

    def reload(self, keys):
        if self.kind == "Linear":
            return self.load_state_dict()
        self.renew(keys)
        if self.rng.integers(2):
            self.layer.restore_weights_for_rl_loading()
        self.fill(self.layer, keys, as_floats=self.rng.integers(2))

    def load_state_dict(self):
        self.renew(self.floats)
        self.kit.load(self.layer, self.fresh().state_dict())

    def load_checkpoint(self):
        if "tp_size" not in self.options:
            self.renew(self.floats)
            self.layer = self.through_a_file(self.fresh(), self.layer)

    def cast(self):
        self.dtype = str(self.rng.choice(DTYPES))
        self.kit.cast(self.layer, self.dtype)

    def move(self):
        self.layer.to("cpu").to(self.kit.device)

    def deepcopy(self):
        self.layer = copy.deepcopy(self.layer)

    def pickle(self):
        self.layer = pickle.loads(pickle.dumps(self.layer))

    # What must hold after each

    def through_a_file(self, source, target):
        self.kit.ql.save_checkpoint(holder(self.kit, layer=source), self.folder)
        return self.kit.ql.load_checkpoint(holder(self.kit, layer=target), self.folder).layer

    def from_state_dict(self):
        self.kit.load(twin := self.blank(), self.layer.state_dict())
        return twin

    def outputs(self, layer):
        rng, dtype = np.random.default_rng(0), reference.dtype(self.dtype)
        inputs = [rng.standard_normal((5, K)).astype(dtype)]
        inputs += [rng.standard_normal((5, 2), np.float32)] * self.is_moe
        inputs += [np.int32([0, 3]), np.int32([1, 2, 4])] * self.is_mot
        return self.kit.array(layer(*map(self.kit.tensor, inputs)))

    def assert_holds_the_floats(self, layer):
        """By the independent decoder."""

        def matrix(expert, parts):
            weights = [self.floats[expert, part][0] for part in parts]
            if self.config:
                format = weight_format(self.config, "bfloat16")
                weights = [reference.dequantize(format, cpu_quantize(format, w), K) for w in weights]
            return np.concatenate(weights).astype(np.float32)

        if self.is_moe:
            for stack, parts in zip(layer.dequantized_weights(), (["w1", "w3"], ["w2"]), strict=True):
                for place, expert in enumerate(layer._local_experts()):
                    assert np.array_equal(self.kit.weight_array(stack[place]), matrix(expert, parts))
        else:
            for expert, one in enumerate([layer, layer.gen_exp] if self.is_mot else [layer]):
                assert np.array_equal(
                    self.kit.weight_array(one.dequantized_weight()), matrix(expert, self.rows)
                )

    def check(self):
        """In any order, since one reading may finish a reload that another would have missed."""
        is_whole, expected = "tp_size" not in self.options, self.outputs(self.fresh())
        readings = {"call": lambda: self.layer, "state dict": self.from_state_dict}
        if is_whole:
            readings["file"] = lambda: self.through_a_file(self.layer, self.blank())
        for name in self.rng.permutation(list(readings)):
            layer = readings[name]()
            assert same_bytes(self.outputs(layer), expected), name
            if is_whole:
                self.assert_holds_the_floats(layer)


CHANGES = ["load", "reload_some", "reload_some", "load_state_dict", "load_checkpoint"]
CHANGES += ["cast", "move", "deepcopy", "pickle"]


def test_every_layer_class_has_a_case(host_kit):
    public = {name: getattr(host_kit.ql, name) for name in host_kit.ql.__all__}
    layers = {name for name, one in public.items() if isinstance(one, type) and issubclass(one, WeightHolder)}
    assert layers == {kind for kind, *_ in LAYERS.values()}


@pytest.mark.parametrize("config", [None, "wint4-g32-zeros", "mxfp4", "nvfp4-static"])
@pytest.mark.alike("replicated", "column", "row", "merged", "qkv")
@pytest.mark.alike("mot", "mot-row", "mot-merged", "mot-qkv")
@pytest.mark.alike("moe-copies", "moe-rank")
@pytest.mark.parametrize("case", LAYERS)
def test_any_sequence_of_changes(storage_kit, rng, tmp_path, case, config):
    history = History(storage_kit, rng, case, config and CONFIGS[config], tmp_path)
    for _ in range(STEPS):
        # A check finishes whatever is pending, so some changes follow one another with none between.
        for change in rng.choice(CHANGES, rng.integers(1, 4)):
            print(change)  # for the report of a failure
            getattr(history, change)()
        history.check()
