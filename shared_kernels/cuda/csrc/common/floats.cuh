// Runs of a float matrix with any strides.
#pragma once
#include "common/matrix.cuh"

// Past the end of the row it holds zeros.
template <class Float> struct alignas(16) RunOf {
  using Floats = Matrix<typename Float::Bits>;
  static constexpr int PER_WORD = 4 / sizeof(typename Float::Bits);
  u32 words[RUN / PER_WORD];

  static bool moves_whole(const Floats& matrix, int row, int column, int k) {
    return matrix.column_stride == 1 && column + RUN <= k && u64(&matrix(row, column)) % 16 == 0;
  }
  static RunOf& in_place(const Floats& matrix, int row, int column) {
    return reinterpret_cast<RunOf&>(matrix.data[row * matrix.row_stride + u32(column)]);
  }

  RunOf() = default;
  RunOf(const Floats& matrix, int row, int column, int k, bool aligned = false) {
    if (aligned || moves_whole(matrix, row, column, k)) {
      *this = in_place(matrix, row, column);
      return;
    }
    *this = {};
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (column + i < k) set(i, matrix(row, column + i));
  }

  template <class Values> explicit RunOf(Values value_at) {
#pragma unroll
    for (int i = 0; i < RUN; i += PER_WORD) {
      if constexpr (PER_WORD == 2) words[i / 2] = Float::pair(value_at(i), value_at(i + 1));
      else words[i] = Float::encode(value_at(i));
    }
  }

  void store(const Floats& matrix, int row, int column, int k, bool aligned = false) const {
    if (aligned || moves_whole(matrix, row, column, k)) {
      in_place(matrix, row, column) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (column + i < k) matrix(row, column + i) = bits(i);
  }

  RunOf masked(u32 mask) const {
    RunOf run = *this;
#pragma unroll
    for (u32& word : run.words) word &= mask;
    return run;
  }

  typename Float::Bits bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * 16; }
  void set(int i, u32 bits) { words[i / PER_WORD] |= bits << i % PER_WORD * 16; }  // on zeros
  float operator[](int i) const { return Float::decode(bits(i)); }
};

using Float = QL_Float;
using FloatRun = RunOf<Float>;
using Floats = FloatRun::Floats;
