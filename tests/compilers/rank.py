"""What each of two processes checks: `python -m tests.compilers.rank torch|paddle`."""

import sys

import numpy as np

from tests.compilers.cases import Case, K, N, assert_same, assert_same_gradients, moe, parallel
from tests.kits import PaddleKit, TorchKit


def main(name):
    kit, rng = {"torch": TorchKit, "paddle": PaddleKit}[name]("cpu"), np.random.default_rng(0)
    lib, distributed = kit.lib, kit.lib.distributed
    distributed.init_process_group("gloo") if name == "torch" else distributed.init_parallel_env()
    group, config = distributed.new_group([0, 1]), "wint4-g32-zeros"

    class Block(kit.Module):
        def __init__(self, dtype):
            super().__init__()
            self.column = parallel("MergedColumn", config, [48, 24], gather_output=True)(
                kit, rng, dtype
            ).layer
            self.row = parallel("Row", config, input_is_parallel=False, tp_group=group)(kit, rng, dtype).layer
            self.experts = moe(config, ep_group=group)(kit, rng, dtype).layer
            self._adds_bias = False

        def forward(self, x, logits=None):
            x = x if logits is None else self.experts(x, logits)
            return self.column(x) * self.row(x)

    def compiled(block):
        if name == "torch":
            return lib.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)

        def call(x, logits=None):
            return block(x, logits)

        return lib.jit.to_static(call, full_graph=True, backend=None)

    case = Case(
        Block("bfloat16" if name == "torch" else "float32"), lambda tokens: [rng.random((tokens, 4), "f")]
    )
    function = compiled(case.layer)
    for tokens in 5, 12:
        inputs = case.inputs(kit, rng, tokens, case.layer.row._input_dtype)
        assert_same(kit, function(*inputs), case.layer(*inputs))
    if name == "torch":
        assert lib._dynamo.utils.counters["stats"]["unique_graphs"] == 1

    block = Block("float32")
    assert (block.row.in_features, block.column.out_features) == (K // 2, N // 2)
    assert_same_gradients(kit, rng, case._replace(layer=block), compiled(block))
    distributed.barrier()
    if name == "torch":
        distributed.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main(sys.argv[1])
