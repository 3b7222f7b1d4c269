// Runs of a float matrix with any strides.
#pragma once
#include "common/matrix.cuh"

using Float = QL_Float;
using Floats = Matrix<Float::Bits>;

// Past the end of the row it holds zeros.
struct alignas(16) FloatRun {
  static constexpr int PER_WORD = 4 / sizeof(Float::Bits);
  u32 words[RUN / PER_WORD];

  static bool moves_whole(const Floats& matrix, int row, int column, int k) {
    return matrix.column_stride == 1 && column + RUN <= k && u64(&matrix(row, column)) % 16 == 0;
  }

  FloatRun() = default;
  FloatRun(const Floats& matrix, int row, int column, int k) {
    if (moves_whole(matrix, row, column, k)) {
      *this = reinterpret_cast<const FloatRun&>(matrix(row, column));
      return;
    }
    *this = {};
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (column + i < k) set(i, matrix(row, column + i));
  }

  void store(const Floats& matrix, int row, int column, int k) const {
    if (moves_whole(matrix, row, column, k)) {
      reinterpret_cast<FloatRun&>(matrix(row, column)) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (column + i < k) matrix(row, column + i) = bits(i);
  }

  Float::Bits bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * 16; }
  void set(int i, u32 bits) { words[i / PER_WORD] |= bits << i % PER_WORD * 16; }  // on zeros
  float operator[](int i) const { return Float::decode(bits(i)); }
};
