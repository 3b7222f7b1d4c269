"""Runs FastDeploy 2.6's Python source on a CPU. FASTDEPLOY_SOURCE names the folder that holds `fastdeploy/`.

Real: the worker's arguments, the config, plug-ins, the choice of a quantization method, loaders, model
classes, linear and MoE layers, expert-parallel runners and graph optimization.

Replaced:
  - The platform says CUDA (sm_80), while every tensor stays on the CPU.
  - Compiled ops can be imported, and raise when called. So FastDeploy's own quantized methods build, but
    cannot compute. Its engine, server and model runner are never started.
  - Norms, SwiGLU, float experts and attention are those of `kernels`, and DeepEP is `deep_ep`.
  - Unless `paddle.distributed` is initialized, a rank is only a number, with no collectives.
  - Packages for serving, video and telemetry are mocks where they are absent.
  - Paddle's translator is mended for Python 3.11, on which not even a float model becomes one graph.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import inspect
import json
import logging
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import tests.serving.offline  # noqa: F401  Before Paddle and FastDeploy read the environment.

# isort: split
import paddle
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.layers.mpu import mp_ops

from tests.serving.fastdeploy import deep_ep, kernels
from tests.serving.models import TOKENS

_OPS = "fastdeploy.model_executor.ops.gpu"


@functools.cache
def start():
    """Makes `fastdeploy` importable. It loads qlayers as a server does, through the entry point."""
    source = Path(os.environ["FASTDEPLOY_SOURCE"]).resolve()
    if not (source / "fastdeploy/model_executor").is_dir():
        raise FileNotFoundError(
            f"FASTDEPLOY_SOURCE must hold FastDeploy's fastdeploy/, and {source} does not"
        )
    # The engine gives its workers these settings for static graphs.
    os.environ.update(FD_PLUGINS="qlayers", SOT_ENABLE_0_SIZE_FALLBACK="0", SOT_SPECIALIZED_DIM_NUMBERS="no")
    importlib.import_module("paddleformers.transformers")  # first, or it would take the mocks for packages
    _replace_imports(source)
    _replace_device()
    _replace_kernels()
    _replace_process_groups()
    _mend_translator()
    importlib.import_module("fastdeploy.worker.worker_process")
    importlib.import_module("fastdeploy.model_executor.models")
    logging.disable(logging.WARNING)


def config(folder, *flags, rank=0, ranks=1, dtype="float32"):
    """What a worker makes of its command line. A value may be a dict, and that of --quantization a name."""
    start()
    from fastdeploy.worker import worker_process

    options = {
        "--model": folder,
        "--dtype": dtype,
        "--tensor_parallel_size": ranks,
        "--device_ids": ",".join(map(str, range(ranks))),
        "--max_model_len": 64,
        "--max_num_batched_tokens": 64,
        "--ori_vocab_size": 128,
        "--load_choices": "default_v1",
        "--speculative_config": {},
        "--graph_optimization_config": {"use_cudagraph": False},
    }
    words = ["worker"]
    for word in (*(part for option in options.items() for part in option), *flags):
        if words[-1] == "--quantization" and isinstance(word, str):
            word = {"quantization": word}  # the form in which the engine passes it on
        words.append(json.dumps(word) if isinstance(word, dict) else str(word))
    with mock.patch.object(sys, "argv", words):
        return worker_process.initialize_fd_config(worker_process.parse_args(), ranks, rank)


@paddle.no_grad()
def load(folder, *flags, **options):
    """One rank's model, from FastDeploy's own loader. Takes the arguments of `config`."""
    settings = config(folder, *flags, **options)
    from fastdeploy.model_executor.model_loader import get_model_loader

    return get_model_loader(settings.load_config).load_model(fd_config=settings)


@paddle.no_grad()
def logits(model, tokens=TOKENS, phase="prefill"):
    """For one prompt, as a NumPy `[tokens, vocabulary]`. MLA and expert parallelism heed the phase."""
    from fastdeploy.model_executor.forward_meta import ForwardMeta

    ids = paddle.to_tensor(list(tokens))
    step = ForwardMeta(ids, attn_backend=kernels.Attention(), position_ids=paddle.arange(len(ids)))
    step.max_len_tensor_cpu = paddle.to_tensor([0, phase == "prefill", phase == "decode"], "int32")
    model.fd_config.model_config.moe_phase.phase = phase
    return model.compute_logits(model({"ids_remove_padding": ids}, step)).numpy()


class _MockFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is asked last, so an installed package wins."""

    PACKAGES = ("aiohttp", "cv2", "decord", "etcd3", "gunicorn", "moviepy", "pynvml", "uvicorn", "xlwt")
    PREFIXES = ("opentelemetry.instrumentation", "opentelemetry.exporter", _OPS + ".")

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.PACKAGES or name.startswith(self.PREFIXES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = mock.MagicMock(name=spec.name)
        module.__name__, module.__path__, module.__spec__ = spec.name, [], spec
        return module

    def exec_module(self, module):
        pass


class _CompiledOps(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or name in ("deep_gemm", "deep_ep"):  # these two are packages
            raise AttributeError(name)

        def op(*arguments, **options):
            raise NotImplementedError(f"the harness has no compiled op {name}")

        return op


def _replace_imports(source):
    sys.meta_path.append(_MockFinder())
    # A bare package, because the real __init__ imports the engine.
    package, ops = ModuleType("fastdeploy"), _CompiledOps(_OPS)
    package.__path__, ops.__path__ = [str(source / "fastdeploy")], []
    ops.fused_rotary_position_encoding = lambda *arguments: None
    sys.modules.update({"fastdeploy": package, _OPS: ops})
    importlib.import_module("fastdeploy.envs")
    paddle.distributed.communication.deep_ep = deep_ep


def _replace_device():
    from fastdeploy import platforms

    class Cuda(platforms.CUDAPlatform):
        def is_cuda(self):
            return True

        def is_cpu(self):
            return False

        @classmethod
        def available(cls):
            return True

    platforms._current_platform = Cuda()
    card = SimpleNamespace(major=8, minor=0, multi_processor_count=108, name="none")
    paddle.Tensor.cuda = lambda self, *arguments, **options: self
    paddle.device.cuda.get_device_properties = lambda *device: card
    paddle.device.empty_cache = paddle.device.cuda.empty_cache = paddle.device.synchronize = lambda *_: None


def _replace_kernels():
    fused = importlib.import_module("paddle.incubate.nn.functional")
    fused.fused_rms_norm, fused.fused_bias_act = kernels.rms_norm, kernels.swiglu  # before they are imported
    importlib.import_module("fastdeploy.model_executor.ops").gpu = sys.modules[_OPS]
    importlib.import_module("fastdeploy.model_executor.utils")._support_new_h2d = True  # it would ask the GPU
    from fastdeploy.model_executor.layers import normalization
    from fastdeploy.model_executor.layers.moe.fused_moe_cutlass_backend import CutlassMoEMethod

    normalization._TRITON_AVAILABLE = False  # so that it takes its own plain QK norm
    CutlassMoEMethod.apply = kernels.float_experts


def _mend_translator():
    """It takes Python 3.11's jump for `x is None` to depend on the values of a tensor x."""
    from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutorBase

    for name, jump in list(vars(OpcodeExecutorBase).items()):
        if name.startswith("POP_JUMP") and name.endswith("NONE"):
            setattr(OpcodeExecutorBase, name, inspect.getclosurevars(jump).nonlocals["normal_jump"])


def _replace_process_groups():
    from fastdeploy.config import ParallelConfig

    def set_groups(self):
        rank, ranks = self.tensor_parallel_rank, self.tensor_parallel_size
        world = paddle.distributed.is_initialized() and paddle.distributed.get_group()
        self.tp_group = world if world and ranks > 1 else Group(rank, 0, list(range(ranks)))
        self.ep_group = world or self.tp_group
        fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()
        fleet.base.topology._HYBRID_PARALLEL_GROUP = fleet.fleet._hcg = SimpleNamespace(
            get_model_parallel_group=lambda: self.tp_group,
            get_model_parallel_rank=lambda: rank,
            get_model_parallel_world_size=lambda: ranks,
        )

    ParallelConfig.set_communicate_group = set_groups
    mp_ops._mp_allreduce, mp_ops._c_concat = kernels.all_reduce, kernels.all_gather
    mp_ops._c_identity = lambda x, **options: x
    fleet.meta_parallel.get_rng_state_tracker().add("model_parallel_rng", 1)
