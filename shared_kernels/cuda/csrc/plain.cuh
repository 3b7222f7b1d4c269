// The plain layout of a quantized [n, k] matrix, as formats.py defines it.
// Compile-time: Element, Scale, BLOCK_ROWS and BLOCK_COLUMNS (0 spans the axis), ZERO_POINT.
#pragma once
#include "numbers.cuh"

constexpr int BITS = Element::BITS;

// Eight codes fill whole bytes at any width, so one thread owns such a run.
constexpr int RUN = 8;

template <class T> struct Matrix {
  T* data;
  i64 row_stride, column_stride;
  T& operator()(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};

struct Plain {
  Matrix<u8> codes;
  Matrix<Scale::Bits> scales;
  Matrix<signed char> zeros;
  int n, k;

  static int block_row(int row) { return BLOCK_ROWS ? row / max(BLOCK_ROWS, 1) : 0; }
  static int block_column(int column) { return BLOCK_COLUMNS ? column / max(BLOCK_COLUMNS, 1) : 0; }
  Scale::Bits& scale_at(int row, int column) const { return scales(block_row(row), block_column(column)); }
  signed char& zero_at(int row, int column) const { return zeros(block_row(row), block_column(column)); }

  int run_bytes(int column) const { return ceil_div(min(k - column, RUN) * BITS, 8); }

  u64 load_run(int row, int column) const {
    u64 run = 0;
    for (int i = 0; i < run_bytes(column); i++) run |= u64(codes(row, column / RUN * BITS + i)) << 8 * i;
    return run;
  }

  // Drops the codes past the end of the row.
  void store_run(int row, int column, u64 run) const {
    if (k - column < RUN) run &= (1ull << (k - column) * BITS) - 1;
    for (int i = 0; i < run_bytes(column); i++) codes(row, column / RUN * BITS + i) = run >> 8 * i;
  }
};

inline u32 code_in_run(u64 run, int index) { return run >> index * BITS & (1 << BITS) - 1; }
