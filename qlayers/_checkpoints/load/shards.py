"""Loads fused and tensor-parallel layers, reading only what the rank needs of each stored tensor."""

from collections.abc import Iterator

import numpy as np

from qlayers._checkpoints.formats.origins import Origins, Piece
from qlayers._checkpoints.formats.stored import FLOATS
from qlayers._checkpoints.load.context import LoadContext
from qlayers._checkpoints.load.copies import Excerpt, bands, write_bands
from qlayers._checkpoints.load.finite import check_finite
from qlayers._checkpoints.load.names import FusedNames
from qlayers._config.config import weight_format
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Tensor
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.memory import new_stage
from qlayers._sharding.cutting import Source
from qlayers._sharding.shard import Window
from qlayers._weight.spec import NAMES

_HOST = Device("cpu")


class Fill:
    """A layer takes the scheme of quantized files. Float files are quantized to its own, if it has one."""

    def __init__(
        self, job: LoadContext, paths: list[str], layer: LoadingMixin, names: FusedNames, tied: bool
    ) -> None:
        """`paths` are the layer's in the model. If it is `tied`, another name may bring its float weight."""
        self._job, self._layer, self._path, shard = job, layer, paths[0], layer._shard
        self._device, self._parts = job.device_of(layer._weight._tensors["weight"]), range(len(shard.parts))
        ways = [way for path in paths for way in names.candidates(path, [part.id for part in shard.parts])]
        self._origins = Origins(job.checkpoint, shard, ways)
        wholes = self._origins.wholes
        job.linears.update(paths, (whole.path for whole in wholes))
        job.replaced.update(f"{path}.{name}" for path in paths for name in (*NAMES, "bias"))

        self._spec, self._act_order, self._anew = layer._stage.spec, layer._stage.act_order, False
        self._tied, self._quantized = tied, any(whole.mark() for whole in wholes)
        self._float_parts = () if self._quantized or (tied and not wholes[0].is_there()) else self._parts
        if self._quantized:
            self._rehearse()
        elif self._spec.config:
            self._spec.engine(
                self._device, layer._stage.scale_dtype, self._act_order
            )  # raises if none serves
        for index in self._float_parts:
            excerpt = self._floats(index)
            for _, band in bands(excerpt):
                check_finite(excerpt.tensors, excerpt.name, band, layer._stage)
        self._biases()

    def apply(self) -> None:
        layer = self._layer
        if self._anew:
            layer._empty(self._spec, self._act_order, layer._weight._device)
        if self._tied and layer._weight._device.platform == "meta":  # the other name has given it memory
            layer._weight._tensors["weight"] = layer._parameters["weight"]
        layer._adopt(self._spec.config, self._act_order)
        layer._allocate(self._device)
        layer._stage.pieces.clear()  # of a load that was left half done
        for piece in self._pieces() if self._quantized else ():
            for name, tensor, window in self._tensors(piece):
                layer._load(name, tensor, piece.part, window)
        for index in self._float_parts:
            self._load_floats(index)
        for index, bias in enumerate(self._biases()):
            layer._load("bias", bias, index, layer._shard.window(index, None))
        layer._finish_loading()

    def _rehearse(self) -> None:
        """Puts the tensors through a stage of its own, which refuses whatever the layer's would."""
        layer, pieces = self._layer, self._pieces()
        config, self._act_order = pieces[0].plain.config, pieces[0].plain.g_idx is not None
        self._spec = self._spec._replace(config=config)
        stage = new_stage(self._spec, layer._shard, self._act_order, layer._asked_scale_dtype)
        for piece in pieces:
            self._job.used |= piece.stored.taken
            for name, tensor, window in self._tensors(piece):
                label = f"{piece.stored.tensors.listing}: {piece.stored.path}.{name}"
                stage.add(name, Source(tensor, label, window, layer._shard.locate(piece.part)[1]), _HOST)
        scales = stage.state(_HOST, dict)[self._spec.tensor_names().present()[1]]
        dtype = self._job.framework.dtype(scales)
        stage.spec.engine(self._device, dtype, self._act_order)  # raises if none serves
        # Scales that were loaded before hold these exactly only in the same dtype, or in float32.
        fits = not layer._stage.fixed or layer._stage.scale_dtype in (dtype, "float32")
        self._anew = config._scheme.is_affine and not fits

    def _pieces(self) -> list[Piece]:
        return [piece.for_stage(self._layer._stage) for piece in self._origins.pieces(self._path)]

    def _tensors(self, piece: Piece) -> Iterator[tuple[str, Tensor, Window]]:
        for name, array in piece.plain.by_name(self._spec).items():
            # Shuffled columns may need any group.
            whole = self._act_order and name != "weight"
            window = piece.window._replace(columns=range(self._layer._shard.k)) if whole else piece.window
            yield name, to_tensor(self._job.framework, array, _HOST), window

    def _biases(self) -> list[np.ndarray]:
        biases = []
        for index in () if self._layer._parameters["bias"] is None else self._parts:
            stored = self._origins.stored(index, self._layer._shard.window(index, None))
            biases.append(stored.take("bias", (stored.rows,), *FLOATS).astype(np.float32))
            self._job.used |= stored.taken
        return biases

    def _float_window(self, index: int) -> Window:
        config = self._spec.config
        return self._layer._shard.float_window(
            index, weight_format(config, "float32") if config else None, self._act_order
        )

    def _floats(self, index: int) -> Excerpt:
        stored = self._origins.stored(index, self._float_window(index))
        rows, columns = (stored.rows, stored.columns)[:: -1 if self._job.checkpoint.transposed else 1]
        self._job.used.add(key := stored.check("weight", (rows.size, columns.size), *FLOATS))
        return Excerpt(stored.tensors, key, rows, columns)

    def _load_floats(self, index: int) -> None:
        layer, framework, excerpt = self._layer, self._job.framework, self._floats(index)
        transposed = framework.transposed != self._job.checkpoint.transposed
        if self._spec.config is None:  # straight into the weight, with no copy of it beside
            rows = layer._shard.local(index)
            with layer._weight._editing() as weight:
                part = weight[:, rows] if framework.transposed else weight[rows]
                write_bands(framework, excerpt, part, transposed)
            return
        dtype = excerpt.tensors.entries[excerpt.name].dtype.replace("float64", "float32")
        shape = (excerpt.rows.length, excerpt.columns.length)[:: -1 if transposed else 1]
        write_bands(framework, excerpt, floats := framework.empty(shape, dtype, self._device), transposed)
        layer._load("weight", floats, index, self._float_window(index))
