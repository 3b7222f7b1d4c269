"""CPU kernels on NumPy arrays. Callers own every output, which may hold garbage beforehand."""

from shared_kernels.cpu.dequantizer import dequantize
from shared_kernels.cpu.matmul import gemm
from shared_kernels.cpu.quantizer import quantize
from shared_kernels.cpu.threads import get_num_threads, set_num_threads

__all__ = ["dequantize", "gemm", "get_num_threads", "quantize", "set_num_threads"]
