"""Layers of every class, and the files that a release saves of them.

To add a release's files: `python -m tests.layers.saved FOLDER`, with that release's packages on the path.
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np

K = 64
INT4 = {"name": "wint4", "group_size": 32, "symmetric": False}
STATIC = {"name": "tensor_wise_fp8", "input_scale": 0.02}
RANK = {"tp_rank": 1, "tp_size": 2}
TERM = {"reduce_results": False}
# A layer's class, sizes, config and options.
WHOLE = {
    "replicated": ("ReplicatedLinear", (K, 4, True), None, {}),
    "column": ("ColumnParallelLinear", (K, 4, True), INT4, {"act_order": True}),
    "merged": ("MergedColumnParallelLinear", (K, [4, 4], True), "nvfp4", {}),
    "qkv": ("QKVParallelLinear", (K, 2, 2, 1, True), STATIC, {}),
    "row": ("RowParallelLinear", (K, 4, True), "block_wise_fp8", {}),
    "mot": ("MoTLinear", (K, 4, True, False), None, {}),
    "mot_merged": ("MoTMergedColumnParallelLinear", (K, [4, 4], True, True), "mxfp4", {}),
    "mot_qkv": ("MoTQKVParallelLinear", (K, 2, 2, 1, False, True), INT4, {}),
    "mot_row": ("MoTRowParallelLinear", (K, 4, True, True), "wint8", {}),
    "moe": ("FusedMoE", (3, 2, K, 4), "mxfp4", {"has_bias": True}),
    "moe_static": ("FusedMoE", (3, 2, K, 4), STATIC, {}),
    "moe_float": ("FusedMoE", (3, 2, K, 2), None, {"has_bias": True}),
}
SHARDS = {
    "qkv_rank": ("QKVParallelLinear", (K, 2, 2, 1, True), INT4, RANK),
    "mot_row_rank": ("MoTRowParallelLinear", (2 * K, 4), "wint4", RANK | TERM),
    "moe_tp": ("FusedMoE", (3, 2, K, 40), INT4, RANK | TERM),
    "moe_ep": ("FusedMoE", (3, 2, K, 4), "wint8", {"ep_rank": 0, "ep_size": 2, "log2phy": [2, 0, 1]} | TERM),
    "moe_float_ep": ("FusedMoE", (3, 2, K, 2), None, {"ep_rank": 1, "ep_size": 2} | TERM),
}


class Zoo:
    def __init__(self, name):
        self.lib, self.ql = importlib.import_module(name), importlib.import_module(f"qlayers.{name}")
        self.is_torch = name == "torch"
        self.tensor = self.lib.from_numpy if self.is_torch else self.lib.to_tensor

    def blank(self, cases):
        """The layers, beside a `Linear` of zeros."""
        layers = {
            name: getattr(self.ql, kind)(*sizes, quant_config=config, device="cpu", **options)
            for name, (kind, sizes, config, options) in cases.items()
        }
        weight = self.ql.quantize(self.weight(np.zeros((4, K), np.float32)), INT4)
        layers["linear"] = self.ql.Linear(weight, self.tensor(np.zeros(4, np.float32)))
        return (self.lib.nn.ModuleDict if self.is_torch else self.lib.nn.LayerDict)(layers)

    def loaded(self, cases):
        model = self.blank(cases)
        weight = self.ql.quantize(self.weight(random(4, K)), INT4)
        model["linear"] = self.ql.Linear(weight, self.tensor(random(4)))
        for name in cases:
            self.fill(model[name])
        return model

    def fill(self, layer):
        """With the same values every time."""
        if hasattr(layer, "gen_exp"):
            self.fill_matrix(layer.gen_exp, "", 1, layer.output_size, layer.input_size)
        if hasattr(layer, "num_experts"):
            self.fill_matrix(layer, "w13_", 2, layer.num_experts, 2 * layer.intermediate_size, K)
            self.fill_matrix(layer, "w2_", 3, layer.num_experts, K, layer.intermediate_size)
        else:
            self.fill_matrix(layer, "", 4, layer.output_size, layer.input_size)
        layer.process_weights_after_loading()

    def fill_matrix(self, layer, prefix, seed, *shape):
        tensors = {"weight": self.weight(random(*shape, seed=seed)), "bias": random(*shape[:-1], seed=seed)}
        for name, tensor in tensors.items():
            if (parameter := getattr(layer, prefix + name, None)) is not None:
                parameter.weight_loader(parameter, tensor)

    def weight(self, array):
        return self.tensor(array if self.is_torch else array.swapaxes(-1, -2).copy())

    def output(self, layer):
        inputs = [random(5, K)]
        if hasattr(layer, "num_experts"):
            inputs.append(random(5, layer.num_experts))
        elif hasattr(layer, "gen_exp"):
            inputs += [np.int32([0, 3]), np.int32([1, 2, 4])]
        y = layer(*map(self.tensor, inputs))
        return (y[0] if isinstance(y, tuple) else y).numpy()

    def half_loaded(self):
        """Its gate has come, and its up and bias have not."""
        layer = self.blank({"merged": WHOLE["merged"]})["merged"]
        layer.weight.weight_loader(layer.weight, self.weight(random(8, K, seed=4)[:4]), 0)
        return layer

    def save(self, folder):
        folder.mkdir(parents=True)
        model = self.loaded(WHOLE | SHARDS)
        (folder / "layers.pickle").write_bytes(pickle.dumps((model, self.half_loaded())))
        self.lib.save(model.state_dict(), str(folder / "state_dict"))
        self.ql.save_checkpoint(self.loaded(WHOLE), folder / "checkpoint")
        np.savez(folder / "outputs.npz", **{name: self.output(layer) for name, layer in model.items()})


def random(*shape, seed=0):
    """`RandomState`, as its stream is the same in every release of NumPy."""
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32)


if __name__ == "__main__":
    for framework in ("torch", "paddle"):
        Zoo(framework).save(Path(sys.argv[1]) / framework)
