// Gathers a tensor with any strides into rows that the GEMMs can load 16 bytes at a time.
#include "common/numbers.cuh"
#include "common/overlap.cuh"

using Item = QL_Item;
constexpr int AXES = QL_AXES;

struct Strided {
  const Item* data;
  i64 lengths[AXES], strides[AXES];  // innermost first, padded with length 1
};

extern "C" __global__ void copy(Strided source, Item* out, i64 out_stride, i64 rows, i64 columns) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= rows * columns) return;
  i64 offset = 0, rest = index;
#pragma unroll
  for (int axis = 0; axis < AXES && rest; axis++) {
    offset += rest % source.lengths[axis] * source.strides[axis];
    rest /= source.lengths[axis];
  }
  out[index / columns * out_stride + index % columns] = source.data[offset];
}
