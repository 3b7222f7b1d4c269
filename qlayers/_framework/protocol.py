"""All that qlayers asks of a framework, and the checks that rest on it."""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from qlayers._framework.fused import FusedKernel
from qlayers._framework.ops import Ops
from shared_kernels.backend import Matrix, Scratch
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import FLOAT_DTYPES

Tensor = Any
Module = Any
# Public signatures use these, which each entry point binds to its framework's own types.
TensorT = TypeVar("TensorT")
DTypeT = TypeVar("DTypeT")


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" for NVIDIA, "xpu", ...
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.platform == "cpu" else f"{self.platform}:{self.number}"


class Framework(Hashable, Protocol):
    """Dtypes are named as in NumPy."""

    name: str
    library: Any  # its top module
    tensor_type: type
    transposed: bool  # float weights are [K, N]
    ops: Ops

    def default_device(self) -> Device:
        """Where the framework's own layers would be built now."""

    def default_dtype(self) -> str: ...

    def named_device(self, device: Any) -> Device:
        """For anything that the framework takes as a device."""

    def device(self, tensor: Tensor) -> Device: ...

    def on_cpu(self, tensor: Tensor) -> bool:
        """Unlike `device`, it can be traced."""

    def dtype(self, tensor: Tensor) -> str: ...

    def dtype_name(self, dtype: Any) -> str:
        """For the framework's own dtype, or a name."""

    def view(self, tensor: Tensor) -> View:
        """Raises for anything but this framework's tensors."""

    def address(self, tensor: Tensor) -> int:
        """Its view's pointer."""

    def signature(self, x: Tensor, bias: Tensor | None) -> Hashable:
        """Equal where views differ in their pointers alone, and much cheaper to get."""

    def stream(self, device: Device) -> int:
        """The caller's current stream on a GPU."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Tensor: ...

    def scratch(self, device: Device) -> Scratch | None:
        """Where that costs the host less than a tensor does."""

    def copy(self, tensor: Tensor, device: Any = None, dtype: str | None = None) -> Tensor:
        """A dense copy outside any autograd graph. `device` is a Device or the framework's own kind."""

    def assign(self, target: Tensor, source: Tensor) -> None:
        """Copies values in place, across devices and float dtypes."""

    def clear(self, tensor: Tensor) -> None:
        """Fills with zeros."""

    def reshape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A view where that is possible. `tensor` itself keeps its strides."""

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        """The same memory as another dtype of the same size."""

    def take(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        """The entries along `axis` that an int32 vector names. It records no gradient."""

    def all_finite(self, tensor: Tensor) -> bool: ...

    def float_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The framework's own linear, in x's dtype."""

    def fused_kernel(self, matrix: Matrix, device: Device) -> FusedKernel:
        """For a matrix that one of `FUSED_OPS` takes. It or its kernel raises if the build lacks the op."""

    def parameter(self, tensor: Tensor) -> Tensor:
        """The same memory as a frozen parameter."""

    def mark_changed(self, tensor: Tensor) -> None:
        """Tells autograd that a kernel wrote to it, so that a graph which kept it refuses a backward pass."""

    def version(self, tensor: Tensor) -> int:
        """Counts the in-place changes that the framework has noticed."""

    def needs_gradient(self, x: Tensor, bias: Tensor | None) -> bool: ...

    def with_backward(
        self,
        forward: Callable[..., Tensor],
        backward: Callable[..., Any],
        *inputs: Any,
        kept: tuple[Any, ...] = (),
    ) -> Tensor:
        """`forward(*inputs)`, whose gradient `backward(grad, *kept)` turns into one for each input.

        The backward pass raises if a tensor that is `kept` has changed in place.
        """

    def with_gradient(
        self,
        forward: Callable[[Tensor, Tensor | None], Tensor],
        dequantize: Callable[[str], Tensor],
        x: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """`forward(x, bias)`, recorded so that gradients reach x and bias."""


class ForeignLinear(NamedTuple):
    """A class whose forward is only `x @ W^T + bias`, over its attributes `weight` and `bias`."""

    transposed: bool = False  # Its weight is the other way round from that of the framework's own.
    ranks: str | None = None  # the attribute that counts the ranks over which it is split
    to_parallel: Callable[..., Any] | None = None  # makes our layer from a split one, a config and a method


class Models(Protocol):
    """How a framework's models are walked and changed."""

    module_type: type
    linear_type: type[Module]
    linears: Mapping[str, ForeignLinear]  # by qualified name, so that no library need be imported

    def children(self, module: Module) -> Iterable[tuple[str, Module]]:
        """Every name, even where two hold the same module."""

    def own_tensors(self, module: Module) -> Iterable[Tensor]: ...

    def address(self, tensor: Tensor) -> int:
        """Equal for tensors that are tied."""

    def obstacle(self, linear: Module) -> str | None:
        """Why replacing this float linear would change what the model does, if it would."""

    def is_hooked(self, module: Module) -> bool:
        """Whether a call of it runs or sets up any hook, be that one for gradients or for all modules."""

    def is_compiled(self, module: Module) -> bool:
        """Whether a translator that `Modes.tracing` cannot show runs its forward."""

    def child(self, parent: Module, name: str) -> Module: ...

    def unstacked(self, experts: Module, parts: Mapping[str, list[str]] | None = None) -> Module | None:
        """A twin of a module of stacked matrices, with a float linear over each. None for an unknown kind."""

    def replace(self, parent: Module, name: str, layer: Module) -> None: ...

    def generate(
        self, model: Module, prompts: Tensor, count: int, choose: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """Has a language model add `count` tokens, each the best by `choose(tokens, logits)`."""

    def finish(self, model: Module, is_loaded: bool = False) -> None:
        """Adapts a model whose linears were replaced, or all of whose tensors were loaded."""

    def file_names(self, model: Module) -> "FileNames | None":
        """For a model whose library gives its tensors other names in files."""


class FileNames(Protocol):
    @property
    def joined(self) -> Mapping[str, Any]:
        """By path, a `Joined` for each plain linear that files hold as several."""

    @property
    def turned(self) -> Collection[str]:
        """The matrices, other than linears', that files hold the other way round."""

    @property
    def stand_ins(self) -> Collection[str]:
        """The paths of our linears in whose place the library builds something that is no linear."""

    def adopt(self, checkpoint: Any, state: Container[str]) -> None:
        """Gives a checkpoint's tensors the model's names, of which `state` has those of its floats."""

    def published(self, name: str) -> str:
        """What the library's own files call one of the model's tensors."""

    def expert_names(self, path: str) -> list[str] | None:
        """What it calls an expert's gate, up and down, if it can load these experts one by one."""


def filled(framework: Framework, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Tensor:
    """A one-byte dtype takes 0, or NaN, which sets every bit."""
    if device.platform == "meta":
        return framework.empty(shape, dtype, device)
    like = framework.empty((1,), "uint8", device)
    if ITEM_BYTES[dtype] > 1:
        return framework.ops.full(shape, value, dtype, like)
    octets = framework.ops.full(shape, 255 if value else 0, "uint8", like)
    return octets if dtype == "uint8" else framework.reinterpret(octets, dtype)


def fill(framework: Framework, tensor: Tensor, value: float) -> Tensor:
    """In place, and on the tensor's own device, whichever is current."""
    with (ops := framework.ops).scope(tensor):  # Paddle's `fill_` refuses NaN.
        ops.write(tensor.detach(), ops.full(tensor.shape, value, framework.dtype(tensor), tensor))
    return tensor


def item(framework: Framework, dense: Tensor, index: int) -> Tensor:
    """`dense[index]`, always in the same memory."""
    return framework.reshape(framework.ops.rows(dense, slice(index, index + 1)), tuple(dense.shape[1:]))


def check_tensor(
    framework: Framework, tensor: Tensor, name: str, dtypes: Sequence[str], device: Device | None = None
) -> None:
    if not isinstance(tensor, framework.tensor_type):
        given = f"{type(tensor).__module__.partition('.')[0]}.{type(tensor).__name__}"
        raise TypeError(f"{name} must be a {framework.name} tensor, got {given}")
    if (dtype := framework.dtype(tensor)) not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, got {dtype}")
    if device is not None and framework.device(tensor) != device:
        raise ValueError(f"{name} must be on the weight's device {device}, got {framework.device(tensor)}")


def check_shape(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def float_dtype(framework: Framework, option: str, dtype: Any) -> str:
    if (name := framework.dtype_name(dtype)) not in FLOAT_DTYPES:
        raise TypeError(f"{option} must be {' or '.join(FLOAT_DTYPES)}, got {name}")
    return name


class Lazy(Protocol):
    def holds_back(self) -> bool:
        """Whether a layer that is built now, with no device named, goes on the meta device."""

    def home(self, first: Device) -> Device:
        """Where such a layer gets its memory, if its first tensor is on this device."""

    def lacks_memory(self, tensor: Tensor) -> bool: ...

    def materialize(self, placeholder: Tensor, memory: Tensor) -> Tensor:
        """What takes the placeholder's place, which may be the placeholder itself."""

    def computed_buffers(self, module: Module, ancestors: list[Module]) -> dict[str, Tensor]:
        """By path, those buffers in the module that the model knows how to compute. It changes nothing."""


def initial_device(framework: Framework, lazy: Lazy, named: Any) -> Device:
    """Of a layer that is built empty, from its `device` argument."""
    if named is None:
        return Device("meta") if lazy.holds_back() else framework.default_device()
    return named if isinstance(named, Device) else framework.named_device(named)


def some_of(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
