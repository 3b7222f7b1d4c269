"""Gives memory to a model that was built without: on the meta device, or under `LazyGuard`."""

from collections.abc import Iterable, Iterator, MutableMapping

from qlayers._framework.protocol import Device, Framework, Lazy, Models, Module, Tensor, some_of
from qlayers._layers.linear import LinearMixin

Store = MutableMapping[str, Tensor]
Lineage = list[tuple[str, Module]]  # from the model down to a module, each with the prefix of its names


class Placeholders:
    """Making one checks that every tensor without memory will get values."""

    def __init__(
        self,
        layer_type: type[LinearMixin],
        lazy: Lazy,
        model: Module,
        loaded: Iterable[Tensor],
        replaced: set[str],
    ) -> None:
        """The files fill the `loaded` tensors, and the `replaced` names are seen to by their layers."""
        self._framework: Framework = layer_type._framework
        self._lazy, filled = lazy, set(map(id, loaded))
        self._slots: list[tuple[Store, str, Tensor | None]] = []
        self._computed: dict[str, dict[str, Tensor]] = {}
        unfilled = []
        for lineage in _lineages(layer_type._models, [("", model)]):
            prefix, module = lineage[-1]
            for store, name in list(self._empty_slots(module)):
                if id(store[name]) in filled:
                    self._slots.append((store, name, None))
                elif prefix + name not in replaced:
                    if (values := self._compute(prefix + name, lineage)) is not None:
                        self._slots.append((store, name, values))
                    else:
                        unfilled.append(prefix + name)
        if unfilled:
            raise ValueError(
                f"there is no memory behind {some_of(unfilled)}, and a checkpoint fills only the state dict. "
                "Make such tensors on a real device"
            )

    def materialize(self, device: Device) -> dict[int, Tensor]:
        """By each placeholder's id, the tensor in its place. Ties are kept."""
        framework, made = self._framework, {}
        for store, name, values, old in [(*slot, slot[0][slot[1]]) for slot in self._slots]:
            if id(old) not in made:
                if values is None:
                    memory = framework.empty(tuple(old.shape), framework.dtype(old), device)
                else:
                    memory = framework.copy(values, device)
                made[id(old)] = self._lazy.materialize(old, memory)
            store[name] = made[id(old)]
        return made

    def _compute(self, name: str, lineage: Lineage) -> Tensor | None:
        """A buffer is set for its own module, or for one that holds that."""
        for depth, (prefix, module) in reversed(list(enumerate(lineage))):
            if prefix not in self._computed:
                ancestors = [ancestor for _, ancestor in lineage[:depth]]
                self._computed[prefix] = self._lazy.computed_buffers(module, ancestors)
            if (values := self._computed[prefix].get(name.removeprefix(prefix))) is not None:
                return values
        return None

    def _empty_slots(self, module: Module) -> Iterator[tuple[Store, str]]:
        for store in (module._parameters, module._buffers, module.__dict__):
            for name, value in store.items():
                if isinstance(value, self._framework.tensor_type) and self._lazy.lacks_memory(value):
                    yield store, name


def _lineages(models: Models, lineage: Lineage) -> Iterator[Lineage]:
    yield lineage
    prefix, module = lineage[-1]
    for name, child in models.children(module):
        yield from _lineages(models, [*lineage, (f"{prefix}{name}.", child)])
