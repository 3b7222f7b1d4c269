"""Loads fused and tensor-parallel layers, reading only what the rank needs of each stored tensor."""

from collections.abc import Iterator

import numpy as np

from qlayers._checkpoints.fused import FusedNames, StoredParts, StoredPiece
from qlayers._checkpoints.load.context import HOST, LoadContext, check_finite, write_bands
from qlayers._config.config import weight_format
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Tensor
from qlayers._layers.loading import LoadingMixin
from qlayers._sharding.cutting import Source
from qlayers._sharding.shard import Window
from qlayers._weight.spec import NAMES


class ParallelLoad:
    """A layer takes the scheme of quantized files. Float files are quantized to its own, if it has one."""

    def __init__(
        self, context: LoadContext, paths: list[str], layer: LoadingMixin, names: FusedNames, tied: bool
    ) -> None:
        """`paths` are the layer's in the model. If it is `tied`, another name may bring its float weight."""
        self._context, self._layer, self._path, shard = context, layer, paths[0], layer._shard
        self._device = context.device_of(layer._weight._tensors["weight"])
        self._parts = range(len(shard.parts))
        ways = [way for path in paths for way in names.candidates(path, [part.id for part in shard.parts])]
        self._source = StoredParts(context.checkpoint, shard, ways)
        wholes = self._source.wholes
        context.linears.update(paths, (whole.path for whole in wholes))
        context.replaced.update(f"{path}.{name}" for path in paths for name in (*NAMES, "bias"))

        self._spec, self._act_order = layer._stage.spec, layer._stage.act_order
        self._scale_dtype: str | None = None
        self._tied, self._quantized = tied, self._source.quantized
        self._float_parts = () if self._quantized or (tied and not wholes[0].is_there()) else self._parts
        if self._quantized:
            self._dry_run()
        elif self._spec.config:
            # This raises if no method serves it.
            self._spec.engine(self._device, layer._stage.scale_dtype, self._act_order)
        for index in self._float_parts:
            region = self._source.floats(index, self._float_window(index))
            for _, band in region.bands():
                check_finite(region.tensors, region.name, band, layer._stage)
        self._biases()

    def apply(self) -> None:
        layer = self._layer
        if self._tied and layer._weight._device.platform == "meta":  # The other name gave it memory.
            layer._weight._tensors["weight"] = layer._parameters["weight"]
        layer._adopt(self._spec.config, self._act_order, self._scale_dtype)
        layer._allocate(self._device)
        for piece in self._source.pieces(self._path, self._layer._stage) if self._quantized else ():
            for name, tensor, window in self._tensors(piece):
                layer._load(name, tensor, piece.part, window)
        for index in self._float_parts:
            self._load_floats(index)
        for index, bias in enumerate(self._biases()):
            layer._load("bias", bias, index, layer._shard.window(index, None))
        layer._finish_loading()

    def _dry_run(self) -> None:
        """Puts the tensors through a stage of its own, which refuses whatever the layer's would."""
        layer, pieces = self._layer, self._source.pieces(self._path, self._layer._stage)
        config, self._act_order = pieces[0].plain.config, pieces[0].plain.g_idx is not None
        self._spec = self._spec._replace(config=config)
        stage = layer._sharded[""].new_stage(self._spec, self._act_order)
        for piece in pieces:
            for name, tensor, window in self._tensors(piece):
                label = f"{piece.stored.tensors.listing}: {piece.stored.path}.{name}"
                stage.add(name, Source(tensor, label, window, layer._shard.locate(piece.part)[1]), HOST)
        scales = stage.state(HOST, dict)[self._spec.tensor_names().present()[1]]
        dtype = self._context.framework.dtype(scales)
        stage.spec.engine(self._device, dtype, self._act_order)  # This raises if no method serves it.
        self._scale_dtype = dtype if config._scheme.is_affine else None

    def _tensors(self, piece: StoredPiece) -> Iterator[tuple[str, Tensor, Window]]:
        for name, array in piece.plain.by_name().items():
            # Shuffled columns may need any group.
            whole = self._act_order and name != "weight"
            window = piece.window._replace(columns=range(self._layer._shard.k)) if whole else piece.window
            yield name, to_tensor(self._context.framework, array, HOST), window

    def _biases(self) -> list[np.ndarray]:
        parts = () if self._layer._parameters["bias"] is None else self._parts
        return [self._source.bias(index).astype(np.float32) for index in parts]

    def _float_window(self, index: int) -> Window:
        format = weight_format(self._spec.config, "float32") if self._spec.config else None
        return self._layer._shard.float_window(index, format, self._act_order)

    def _load_floats(self, index: int) -> None:
        layer, framework = self._layer, self._context.framework
        region = self._source.floats(index, window := self._float_window(index))
        transposed = framework.transposed != self._source.transposed
        if self._spec.config is None:  # It goes straight into the weight, with no copy beside it.
            rows = layer._shard.local(index)
            with layer._weight._editing() as weight:
                part = weight[:, rows] if framework.transposed else weight[rows]
                write_bands(framework, region, part, transposed)
            return
        dtype = region.tensors.entries[region.name].dtype.replace("float64", "float32")
        shape = (region.rows.length, region.columns.length)[:: -1 if transposed else 1]
        write_bands(framework, region, floats := framework.empty(shape, dtype, self._device), transposed)
        layer._load("weight", floats, index, window)
