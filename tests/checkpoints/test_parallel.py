"""Fused and tensor-parallel layers: each rank loads its slice, and whole ones are saved exactly."""

from pathlib import Path

import numpy as np
import pytest

from qlayers import get_config
from qlayers._packing.paddle_layouts import pack_weight_only
from tests.checkpoints.files import GPTQ, SAMPLES, gptq, holder, linear, read, sample, under, weight_of, write
from tests.checkpoints.test_refusals import assert_refused
from tests.checks import CONFIGS
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import assert_holds, assert_rank, uneven

pytestmark = pytest.mark.filterwarnings("error:.*has no place")

K = 320  # two ranks cut the groups and blocks
SIZES = {"q_proj": 320, "k_proj": 80, "v_proj": 80, "o_proj": 24, "gate_proj": 200, "up_proj": 200}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
SOME = ["wint8-g-1", "wint4-g128-zeros", "static", "block_wise_fp8", "mxfp6", "nvfp4-static"]


def block(kit, config=None, rank=0, ranks=1, **options):
    options |= {"bias": True, "quant_config": config, "tp_rank": rank, "tp_size": ranks}
    options.setdefault("device", kit.device)
    return holder(
        kit,
        qkv_proj=kit.ql.QKVParallelLinear(K, 80, 4, 1, **options),
        o_proj=kit.ql.RowParallelLinear(K, 24, reduce_results=False, **options),
        gate_up_proj=kit.ql.MergedColumnParallelLinear(K, [200, 200], **options),
    )


def separate(kit, rng, config=None):
    """Its parts' scales are far apart."""
    weights = {name: uneven(rng, (n, K), scale=0.3**i) for i, (name, n) in enumerate(SIZES.items())}
    model = holder(kit, **{name: kit.float_linear(w, random(rng, len(w))) for name, w in weights.items()})
    for name in SIZES:
        setattr(model, name, kit.ql.Linear.from_float(getattr(model, name), config))
    return model


def assert_shards(kit, model, whole, rank=0, ranks=1):
    def share(name, array):
        return array if name in ("k_proj", "v_proj") else np.split(array, ranks)[rank]

    weights, state = {name: weight_of(kit, getattr(whole, name)) for name in SIZES}, kit.state(whole)
    for fused, names in FUSED.items():
        assert_holds(kit, getattr(model, fused), np.concatenate([share(n, weights[n]) for n in names]))
        bias = np.concatenate([share(n, state[f"{n}.bias"]) for n in names])
        np.testing.assert_array_equal(kit.array(getattr(model, fused).bias), bias)
    assert_holds(kit, model.o_proj, np.split(weights["o_proj"], ranks, 1)[rank])


@pytest.mark.parametrize("name", [None, *SOME])
def test_ranks_load_their_slices(kit, rng, tmp_path, name):
    kit.ql.save_checkpoint(whole := separate(kit, rng, CONFIGS.get(name)), tmp_path)
    for rank in range(2):
        assert_shards(kit, kit.ql.load_checkpoint(block(kit, None, rank, 2), tmp_path), whole, rank, 2)


@pytest.mark.parametrize("name", SOME)
def test_floats_are_quantized_as_they_arrive(torch_cpu, paddle_cpu, tmp_path, name):
    for kit in (torch_cpu, paddle_cpu):
        kit.ql.save_checkpoint(separate(kit, np.random.default_rng(0)), tmp_path)
        model = kit.ql.load_checkpoint(block(kit, CONFIGS[name], 1, 2), tmp_path)
        assert_shards(kit, model, separate(kit, np.random.default_rng(0), CONFIGS[name]), 1, 2)


@pytest.mark.parametrize("name", [None, *SOME])
def test_fused_layers_are_saved_as_their_parts(torch_cpu, paddle_cpu, rng, tmp_path, name):
    for kit in (torch_cpu, paddle_cpu):
        kit.ql.save_checkpoint(whole := separate(kit, rng, CONFIGS.get(name)), first := tmp_path / "first")
        kit.ql.save_checkpoint(kit.ql.load_checkpoint(block(kit), first), second := tmp_path / "second")
        assert same_bytes(read(second / "model.safetensors"), read(first / "model.safetensors"))
        fresh = holder(kit, **{name: linear(kit, n, K, bias=True) for name, n in SIZES.items()})
        assert same_bytes(kit.state(kit.ql.load_checkpoint(fresh, second)), kit.state(whole))


@pytest.mark.parametrize("name", [None, *SOME])
def test_tensors_that_are_already_fused(paddle_cpu, rng, tmp_path, name):
    kit, sizes = paddle_cpu, [200, 56]
    layer = kit.layer(uneven(rng, (256, K)), CONFIGS.get(name), bias := random(rng, 256))
    kit.ql.save_checkpoint(holder(kit, gate_up_proj=layer), tmp_path)
    for ranks, rows in {2: np.r_[100:200, 228:256], 1: np.r_[:256]}.items():
        fused = kit.ql.MergedColumnParallelLinear(K, sizes, True, tp_rank=ranks - 1, tp_size=ranks)
        model = kit.ql.load_checkpoint(holder(kit, gate_up_proj=fused), tmp_path)
        assert_rank(kit, rng, fused, weight_of(kit, layer)[rows].astype(float), bias[rows])
    kit.ql.save_checkpoint(model, tmp_path)
    again = kit.ql.MergedColumnParallelLinear(K, sizes, True)
    kit.ql.load_checkpoint(holder(kit, gate_up_proj=again), tmp_path)
    assert_holds(kit, again, weight_of(kit, layer))


@pytest.mark.parametrize(
    ("config", "mapping", "stored"),
    [
        ("wint8", {"w13": ["w1", "w3"]}, {"w1", "w3"}),
        ("wint8", {"w13": ["both"]}, {"both"}),
        ("wint8", None, {"w13"}),
        ("nvfp4", None, {"w13.0", "w13.1"}),
    ],
)
def test_other_names(torch_cpu, rng, tmp_path, config, mapping, stored):
    def build():
        return holder(kit, w13=kit.ql.MergedColumnParallelLinear(64, [8, 8], quant_config=config))

    kit = torch_cpu
    model, fresh = build(), build()
    for index in range(2):
        model.w13.weight.weight_loader(model.w13.weight, kit.weight(uneven(rng, (8, 64))), index)
    kit.ql.save_checkpoint(model, tmp_path, packed_modules_mapping=mapping)
    assert {name.rpartition(".")[0] for name in read(tmp_path / "model.safetensors")} == stored
    fresh.packed_modules_mapping = mapping
    assert same_bytes(kit.state(kit.ql.load_checkpoint(fresh, tmp_path)), kit.state(model))
    with pytest.raises(ValueError, match=r"packed_modules_mapping gives .* for w13"):
        kit.ql.load_checkpoint(fresh, tmp_path, packed_modules_mapping={"w13": ["a", "b", "c"]})


def test_a_child_of_a_layer(torch_cpu, rng, tmp_path):
    def build():
        parent, child = (kit.ql.MergedColumnParallelLinear(64, [8, 8]) for _ in range(2))
        parent.gen_exp = child
        return holder(kit, gate_up_proj=parent)

    kit, names = torch_cpu, ["gate_proj", "up_proj", "gate_gen", "up_gen"]
    layers = [gptq(rng, name, 8, 64) for name in names]
    write(tmp_path, GPTQ, {name: tensor for tensors, _ in layers for name, tensor in tensors.items()})
    model = kit.ql.load_checkpoint(
        build(), tmp_path, packed_modules_mapping={"gate_up_proj.gen_exp": names[2:]}
    )
    kit.ql.save_checkpoint(model, tmp_path)
    layer = kit.ql.load_checkpoint(build(), tmp_path).gate_up_proj
    assert_holds(kit, layer, np.concatenate([weight for _, weight in layers[:2]]))
    assert_holds(kit, layer.gen_exp, np.concatenate([weight for _, weight in layers[2:]]))


def assert_both_splits(kit, folder, whole, bias=False, **options):
    n, k = whole.shape
    for axis, kind in enumerate([kit.ql.ColumnParallelLinear, kit.ql.RowParallelLinear]):
        for rank in (1, 3):
            model = holder(kit, proj=kind(k, n, bias, tp_rank=rank, tp_size=4))
            kit.ql.load_checkpoint(model, folder, **options)
            assert_holds(kit, model.proj, np.split(whole, 4, axis)[rank])


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_slices_of_every_sample(torch_cpu, name):
    kit, (_, tensors, expected) = torch_cpu, sample(name)
    model = holder(kit, proj=linear(kit, *expected.shape, bias=(bias := "proj.bias" in tensors)))
    assert_both_splits(
        kit, SAMPLES / name, weight_of(kit, kit.ql.load_checkpoint(model, SAMPLES / name).proj), bias
    )


@pytest.mark.parametrize(("bits", "arch"), [(4, 70), (4, 80), (8, 70), (8, 80)])
def test_slices_of_paddles_layouts(torch_cpu, rng, tmp_path, bits, arch):
    codes, scales = rng.integers(-8, 8, (40, 640), np.int8), random(rng, (5, 40), "float16")
    tensors = under("proj", quant_weight=pack_weight_only(codes, bits, arch), weight_scale=scales)
    write(tmp_path, {"weight_quantize_algo": f"weight_only_int{bits}", "group_size": 128}, tensors)
    assert_both_splits(torch_cpu, tmp_path, codes * scales.T.repeat(128, 1).astype(float), paddle_arch=arch)


@pytest.mark.parametrize(
    ("group", "shuffled"), [(128, True), (256, True), (96, False), (896, False), (-1, False)]
)
def test_slices_of_gptq(paddle_cpu, rng, tmp_path, group, shuffled):
    tensors, expected = gptq(
        rng, "proj", 20, 896, group=group, order=rng.permutation(896) if shuffled else None
    )
    assert_both_splits(paddle_cpu, write(tmp_path, GPTQ | {"group_size": group}, tensors), expected)


def test_parts_with_and_without_zero_points(torch_cpu, rng, tmp_path):
    kit, (gate, first), (up, second) = (
        torch_cpu,
        gptq(rng, "gate_proj", 8, 64, zeros=8),
        gptq(rng, "up_proj", 8, 64),
    )
    model = holder(kit, gate_up_proj=kit.ql.MergedColumnParallelLinear(64, [8, 8]))
    kit.ql.load_checkpoint(model, write(tmp_path, GPTQ | {"sym": True}, gate | up))
    assert_holds(kit, model.gate_up_proj, np.concatenate([first, second]))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="Linux counts the bytes that are read")
@pytest.mark.parametrize("kind", ["ColumnParallelLinear", "RowParallelLinear"])
@pytest.mark.parametrize("stored", [None, "wint4", "block_wise_fp8", "gptq"])
def test_only_the_ranks_slice_is_read(torch_cpu, rng, tmp_path, stored, kind):
    def bytes_read(ranks):
        model = holder(kit, proj=getattr(kit.ql, kind)(2048, 1024, tp_rank=ranks - 1, tp_size=ranks))
        before = int(Path("/proc/self/io").read_text().split()[1])
        kit.ql.load_checkpoint(model, tmp_path)
        return int(Path("/proc/self/io").read_text().split()[1]) - before

    kit = torch_cpu
    if stored == "gptq":
        write(tmp_path, GPTQ | {"group_size": 128}, gptq(rng, "proj", 1024, 2048, group=128)[0])
    else:
        kit.ql.save_checkpoint(
            holder(kit, proj=kit.layer(random(rng, (1024, 2048), "float16"), stored)), tmp_path
        )
    _, whole, quarter = bytes_read(1), bytes_read(1), bytes_read(4)  # the first may import modules
    assert whole >= (tmp_path / "model.safetensors").stat().st_size
    assert quarter < 0.33 * whole


def test_a_reload_keeps_every_address(kit, rng, tmp_path):
    model, config = block(kit, None, 1, 2), get_config("wint4", group_size=64)
    kit.ql.save_checkpoint(separate(kit, rng, config), tmp_path)
    before = list(kit.ql.load_checkpoint(model, tmp_path).parameters())
    kit.ql.save_checkpoint(whole := separate(kit, rng, config), tmp_path)
    kit.ql.load_checkpoint(model, tmp_path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert_shards(kit, model, whole, 1, 2)


@pytest.mark.parametrize(
    "name, activations",
    [("wint8", "int8"), ("w8a8", None), ("wfp8", "fp8"), ("wfp8afp8", None), ("mxfp8", None)],
)
def test_a_scheme_that_files_name_otherwise_reloads_in_place(torch_cpu, rng, tmp_path, name, activations):
    kit, config = torch_cpu, get_config(name, activations=activations)
    kinds = {"plain": kit.ql.Linear, "row": kit.ql.RowParallelLinear}
    model, other = (
        holder(kit, **{path: kind.from_float(floats, config) for path, kind in kinds.items()})
        for floats in [kit.float_linear(uneven(rng, (8, 64), "float16")) for _ in range(2)]
    )
    before = list(model.parameters())
    kit.ql.save_checkpoint(other, tmp_path)
    kit.ql.load_checkpoint(model, tmp_path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    for layer in (model.plain, model.row):
        assert layer.quant_config == config
        assert_holds(kit, layer, weight_of(kit, other.plain))


def test_floats_that_would_overflow_the_scales(torch_cpu, tmp_path):
    layer = torch_cpu.ql.RowParallelLinear(64, 8, quant_config="wint8", params_dtype="float16")
    write(tmp_path, None, under("proj", weight=np.full((8, 64), 1e8, np.float32)))
    assert_refused(torch_cpu, holder(torch_cpu, proj=layer), tmp_path, "proj.weight .* beyond float16")


def test_scales_of_another_dtype(torch_cpu, rng, tmp_path):
    kit, model = torch_cpu, holder(torch_cpu, proj=torch_cpu.ql.RowParallelLinear(64, 8))
    for dtype in ("bfloat16", "float16"):
        layer = kit.layer(random(rng, (8, 64), dtype), "wint8")
        kit.ql.save_checkpoint(holder(kit, proj=layer), tmp_path)
        assert_holds(kit, kit.ql.load_checkpoint(model, tmp_path).proj, weight_of(kit, layer))
    fixed = holder(kit, proj=kit.ql.RowParallelLinear(64, 8, scale_dtype="bfloat16"))
    assert_refused(kit, fixed, tmp_path, "proj.weight_scale is float16")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "up_proj.weight is missing"),
        ("float", "up_proj.weight is float, but gate_up_proj fuses it"),
        ("order", "up_proj.qweight differs from gate_proj in its scheme or g_idx"),
        ("nan", "up_proj.scales holds NaN"),
        ("extra", "up_proj.pre_quant_scale has no place"),
        ("nan-float", "up_proj.weight holds NaN"),
    ],
)
def test_faults_leave_the_model_untouched(paddle_cpu, rng, tmp_path, fault, message):
    kit, floats = paddle_cpu, random(rng, (8, 64))
    gate, up = gptq(rng, "gate_proj", 8, 64)[0], gptq(rng, "up_proj", 8, 64)[0]
    tensors = {
        "missing": gate,
        "float": gate | {"up_proj.weight": floats},
        "order": gate | up | {"up_proj.g_idx": up["up_proj.g_idx"][::-1]},
        "nan": gate | up | {"up_proj.scales": up["up_proj.scales"] * np.nan},
        "extra": gate | up | {"up_proj.pre_quant_scale": floats[0]},
        "nan-float": {"gate_proj.weight": floats, "up_proj.weight": floats * np.nan},
    }[fault]
    model = holder(
        kit,
        first=kit.ql.ReplicatedLinear(64, 8),
        gate_up_proj=kit.ql.MergedColumnParallelLinear(64, [8, 8], quant_config="wint8"),
    )
    assert_refused(kit, model, write(tmp_path, GPTQ, tensors | gptq(rng, "first", 8, 64)[0]), message)


@pytest.mark.parametrize(("ranks", "message"), [(2, "qkv_proj holds one rank's shard"), (1, "never loaded")])
def test_what_cannot_be_saved(torch_cpu, tmp_path, ranks, message):
    with pytest.raises(ValueError, match=message):
        torch_cpu.ql.save_checkpoint(block(torch_cpu, "wint8", 0, ranks), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("stored", "own"), [("wint4", None), (None, "wint4"), (None, None)])
def test_layers_on_the_meta_device(kit, tmp_path, stored, own):
    if kit.name != "torch":
        pytest.skip("Paddle has no meta device")
    kit.ql.save_checkpoint(separate(kit, np.random.default_rng(0), stored), tmp_path)
    model = kit.ql.load_checkpoint(block(kit, own, 1, 2, device="meta"), tmp_path, device=kit.device)
    assert {p.device.type for p in model.parameters()} == {kit.device}
    assert_shards(kit, model, separate(kit, np.random.default_rng(0), stored or own), 1, 2)


def test_a_head_tied_to_its_embedding(torch_cpu, rng, tmp_path):
    kit, table = torch_cpu, random(rng, (10, 64))
    model = holder(kit, head=kit.ql.ReplicatedLinear(64, 10), embedding=kit.nn.Embedding(10, 64))
    model.embedding.weight = model.head.weight
    kit.ql.load_checkpoint(model, write(tmp_path, None, {"embedding.weight": table}))
    assert_holds(kit, model.head, table)
