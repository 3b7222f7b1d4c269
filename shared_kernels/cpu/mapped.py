"""The mapped product: each expert's rows are gathered, go through the dense kernels, and are scattered."""

from math import erfc

import numpy as np

from shared_kernels.backend import Matrix
from shared_kernels.cpu.jit import Kernel
from shared_kernels.cpu.matmul import gemm
from shared_kernels.cpu.memory import address_of, floats_at
from shared_kernels.cpu.threads import Worker, run
from shared_kernels.dlpack import CPU, View, dense_strides
from shared_kernels.epilogue import Gate
from shared_kernels.formats import QuantTensors
from shared_kernels.mapping import Tiles


class CpuMappedGemm:
    def __init__(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        out_dtype: str,
        gate: Gate | None,
    ) -> None:
        self._matrix, self._experts, self._out_dtype, self._gate = matrix, experts, out_dtype, gate

    def __call__(
        self,
        x: QuantTensors[View],
        tiles: Tiles,
        fanout: int,
        factors: int,
        biases: tuple[int, int],
        y: int,
        stream: int,
        reused: bool = False,
    ) -> None:
        (format, n), inputs = self._matrix[:2], x.codes.numpy()
        slot_count = len(inputs) * fanout
        out = _array(y, self._out_dtype, slot_count, n // 2 if self._gate else n)
        header = _array(tiles.experts, "int32", 1 + tiles.capacity)
        owners = header[1 : 1 + header[0]]
        used = _array(tiles.slots, "int32", len(owners), tiles.width)
        for expert in np.unique(owners).tolist():
            slots = used[owners == expert]
            slots = slots[slots >= 0]
            sums = np.empty((len(slots), n), np.float32)
            gemm(format, self._quantized(expert), inputs[slots // fanout], None, sums, self._matrix.invariant)
            with np.errstate(all="ignore"):
                if factors:
                    sums *= _array(factors, "float32", slot_count)[slots, None]
                if bias := _address(*biases, expert):
                    sums += _array(bias, self._out_dtype, n).astype(np.float32)
                out[slots] = joined(self._gate, sums) if self._gate else sums

    def _quantized(self, expert: int) -> QuantTensors[np.ndarray]:
        return QuantTensors._make(
            first
            and second
            and first._replace(pointer=_address(first.pointer, second.pointer, expert)).numpy()
            for first, second in zip(*self._experts, strict=True)
        )


def _address(first: int, second: int, expert: int) -> int:
    return first + expert * (second - first)


def _array(address: int, dtype: str, *shape: int) -> np.ndarray:
    return View(address, (CPU, 0), dtype, shape, dense_strides(shape)).numpy()


def joined(gate: Gate, sums: np.ndarray) -> np.ndarray:
    """From float32 `[tokens, 2 * N]` to `[tokens, N]`."""
    gates, ups = np.split(sums, 2, axis=1)
    gates, ups = np.minimum(gates, gate.limit), np.clip(ups, -gate.limit, gate.limit)
    slope, cubic, up_offset, erf = gate.curve
    logits = np.ascontiguousarray(slope * (gates + cubic * gates * gates * gates if cubic else gates))
    if not erf:
        return gates / (1 + np.exp(-logits)) * (ups + up_offset)
    run(_squash_by_erf, None, address_of(logits), logits.size, threads=1, scratch=0)
    return gates * logits * (ups + up_offset)


@Kernel
def _squash_by_erf(_: None, address: int, count: int, worker: Worker) -> None:
    """In place. NumPy has no error function."""
    values = floats_at(address)
    for i in range(count):
        values[i] = np.float32(0.5 * erfc(-values[i]))
