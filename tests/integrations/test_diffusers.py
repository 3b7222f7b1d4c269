"""diffusers' transformers are quantized, saved, loaded and offloaded."""

import copy
import gc

import pytest

from tests.checks import run_python
from tests.integrations.tiny_transformers import assert_near, contents, held_exactly, torch

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}
TEXT = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
MODELS = {  # the options of each, and the shapes of its inputs
    "FluxTransformer2DModel": (
        {**TEXT, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
        {"hidden_states": (1, 16, 4), "pooled_projections": (1, 32), "img_ids": (16, 3), "txt_ids": (6, 3)},
    ),
    "SD3Transformer2DModel": (
        {**TEXT, "sample_size": 8, "caption_projection_dim": 32, "out_channels": 4, "pos_embed_max_size": 8},
        {"hidden_states": (1, 4, 8, 8), "pooled_projections": (1, 32)},
    ),
    "WanTransformer3DModel": (
        {"out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32},
        {"hidden_states": (1, 4, 2, 8, 8)},
    ),
}
FLUX = "FluxTransformer2DModel"
NAMES = [pytest.param(name, marks=[pytest.mark.full] * (name != FLUX)) for name in MODELS]


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


def build(name):
    torch.manual_seed(0)
    return held_exactly(getattr(diffusers, name)(**HEADS, **MODELS[name][0]), "wint4")


@pytest.mark.filterwarnings("ignore:calibration saw too few")  # The last block's text has no use.
@pytest.mark.parametrize("name", NAMES)
def test_calibration_gains(ql, name):
    torch.manual_seed(0)
    original = getattr(diffusers, name)(**HEADS, **MODELS[name][0])
    shapes = MODELS[name][1] | {"encoder_hidden_states": (1, 6, 32)}
    *seen, unseen = (
        {key: torch.randn([32, *shape[1:]] if shape[0] == 1 else shape) for key, shape in shapes.items()}
        | {"timestep": torch.rand(32)}
        for _ in range(3)
    )
    models = (ql.quantize_model(copy.deepcopy(original), "wint4", calibration=b) for b in (seen, None))
    found, nearest = (ql.evaluate(model, original, [unseen]).error for model in models)
    assert found < 0.9 * nearest


def output(model, device="cpu"):
    random, shapes = torch.Generator().manual_seed(0), MODELS[type(model).__name__][1]
    inputs = {
        name: torch.randn(shape, generator=random).to(device, model.dtype)
        for name, shape in (shapes | {"encoder_hidden_states": (1, 6, 32)}).items()
    }
    with torch.no_grad():
        return model(**inputs, timestep=torch.ones(1, device=device))[0]


@pytest.mark.parametrize("name", NAMES)
def test_every_linear_is_quantized(ql, tmp_path, name):
    (floats := build(name)).save_pretrained(tmp_path / "transformer", max_shard_size="100KB")
    loaded = ql.from_pretrained(tmp_path, "wint4", subfolder="transformer")
    for model in loaded, ql.quantize_model(copy.deepcopy(floats), "wint4"):
        assert not [path for path, module in model.named_modules() if type(module) is torch.nn.Linear]
        assert model.num_parameters() == floats.num_parameters()
        assert_near(output(model), output(floats))
    for model in loaded, floats:
        model.fuse_qkv_projections()
    assert_near(output(loaded), output(floats))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", ["wint4", "fp8"])
@pytest.mark.parametrize("name", NAMES)
def test_it_comes_back_from_its_files(ql, tmp_path, name, scheme, dtype):
    build(name).save_pretrained(tmp_path / "float")
    model = ql.quantize_model(
        getattr(diffusers, name).from_pretrained(tmp_path / "float", dtype=dtype), scheme
    )
    model.save_pretrained(folder := tmp_path / "quantized")
    loaded = ql.from_pretrained(tmp_path / "float", scheme, dtype=dtype)
    for again in loaded, ql.from_pretrained(folder), type(model).from_pretrained(folder, dtype=dtype):
        assert contents(again) == contents(model) and torch.equal(output(again), output(model))


def test_a_pipeline_saves_and_loads(ql, tmp_path):
    parts = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    model, scheduler = ql.quantize_model(build(FLUX), "fp8"), diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, transformer=model, **parts).save_pretrained(tmp_path)
    again = diffusers.FluxPipeline.from_pretrained(tmp_path, **parts).transformer
    assert torch.equal(output(again), output(model))
    with pytest.raises(FileNotFoundError, match='subfolder="transformer"'):
        ql.from_pretrained(tmp_path)


@pytest.mark.parametrize("earlier", ["quantized", "float"])
def test_diffusers_leaves_an_earlier_file_beside_its_own(ql, tmp_path, earlier):
    (ql.quantize_model(build(FLUX), "fp8") if earlier == "quantized" else build(FLUX)).save_pretrained(
        tmp_path
    )
    (model := build(FLUX)).proj_out.bias.data += 1
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_near(output(ql.from_pretrained(tmp_path)), output(model))
    ql.quantize_model(model, "wint8").save_pretrained(tmp_path)
    assert torch.equal(output(ql.from_pretrained(tmp_path)), output(model))


OFFLOADS = {
    "sequential": lambda model, device: pytest.importorskip("accelerate").cpu_offload(model, device),
    "whole": lambda model, device: pytest.importorskip("accelerate").cpu_offload_with_hook(model, device),
    "blocks": lambda model, device: model.enable_group_offload(device, num_blocks_per_group=1),
    "kept blocks": lambda model, device: model.enable_group_offload(
        device, num_blocks_per_group=1, use_stream=device.type == "cuda", low_cpu_mem_usage=True
    ),
    "leaves": lambda model, device: model.enable_group_offload(
        device, offload_type="leaf_level", use_stream=device.type == "cuda"
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading(ql, device, name, offload):
    model = ql.quantize_model(build(name), "fp8")
    expected = output(copy.deepcopy(model).to(device), device)
    offload(model, torch.device(device))
    assert all(torch.equal(output(model, device), expected) for _ in range(2))


@pytest.mark.gpu
@pytest.mark.parametrize("record_stream", [False, True])
def test_offloaded_groups_leave_the_gpu(ql, record_stream):
    from diffusers.hooks import apply_group_offloading

    model = torch.nn.Sequential(*(ql.Linear.from_float(torch.nn.Linear(1024, 1024), "wint8") for _ in "abc"))
    x = torch.randn(3, 1024, device="cuda")
    expected = copy.deepcopy(model).cuda()(x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    apply_group_offloading(
        model, "cuda", offload_type="leaf_level", use_stream=True, record_stream=record_stream
    )
    assert all(torch.equal(model(x), expected) for _ in range(3))
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 1024 * 1024


def test_a_layer_is_offloaded_by_diffusers_that_is_imported_later():
    run_python("""if True:
        import torch, qlayers.torch as ql
        model = torch.nn.Sequential(*(ql.Linear.from_float(torch.nn.Linear(64, 64), "wint8") for _ in "ab"))
        expected, weight = model(x := torch.randn(3, 64)), model[0].weight
        from diffusers.hooks import apply_group_offloading
        apply_group_offloading(model, "cpu", offload_type="leaf_level", low_cpu_mem_usage=True)
        assert all(torch.equal(model(x), expected) for _ in range(2)) and model[0].weight is weight
    """)


def test_groups_are_not_offloaded_to_disk(ql, tmp_path):
    model = ql.quantize_model(build(FLUX), "fp8")
    with pytest.raises(ValueError, match=r"Disk offloading is not supported .*WeightTensor"):
        model.enable_group_offload("cpu", num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
