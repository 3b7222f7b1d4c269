// The plain layout of a quantized [n, k] matrix, as formats.py defines it.
#pragma once
#include "common/format.cuh"
#include "common/matrix.cuh"

constexpr int BITS = Element::BITS;

struct Plain {
  Matrix<u8> codes;
  Matrix<Scale::Bits> scales;
  Matrix<signed char> zeros;
  float* outer;
  int n, k;

  static int block_row(int row) { return BLOCK_ROWS ? row / max(BLOCK_ROWS, 1) : 0; }
  static int block_column(int column) { return BLOCK_COLUMNS ? column / max(BLOCK_COLUMNS, 1) : 0; }
  Scale::Bits& scale_at(int row, int column) const { return scales(block_row(row), block_column(column)); }
  signed char& zero_at(int row, int column) const { return zeros(block_row(row), block_column(column)); }
  float& outer_at(int row) const { return outer[OUTER_BY_ROW ? row : 0]; }

  int run_bytes(int column) const { return ceil_div(min(k - column, RUN) * BITS, 8); }

  // Whole runs of 4 and 8 bits move in one access, where the rows are aligned.
  using Word = Either<BITS == 8, u64, u32>;
  u8* run_at(int row, int column) const { return codes.data + row * codes.row_stride + u32(column) / RUN * BITS; }
  bool is_word(int row, int column) const { return BITS != 6 && column + RUN <= k && u64(run_at(row, column)) % BITS == 0; }

  u64 load_run(int row, int column) const {
    if (is_word(row, column)) return *reinterpret_cast<const Word*>(run_at(row, column));
    u64 run = 0;
#pragma unroll 1
    for (int i = 0; i < run_bytes(column); i++) run |= u64(run_at(row, column)[i]) << 8 * i;
    return run & mask(column);
  }

  bool is_aligned() const { return codes.is_aligned(k, BITS == 6 ? 2 : BITS); }

  void store_run(int row, int column, u64 run, bool aligned = false) const {
    if (aligned ? BITS != 6 : is_word(row, column)) {
      *reinterpret_cast<Word*>(run_at(row, column)) = run;
    } else if (aligned || (BITS == 6 && column + RUN <= k && u64(run_at(row, column)) % 2 == 0)) {
#pragma unroll
      for (int i = 0; i < 3; i++) reinterpret_cast<u16*>(run_at(row, column))[i] = run >> 16 * i;
    } else {
#pragma unroll 1
      for (int i = 0; i < run_bytes(column); i++) run_at(row, column)[i] = (run & mask(column)) >> 8 * i;
    }
  }

  // Drops the codes past the end of the row.
  u64 mask(int column) const { return k - column < RUN ? (1ull << (k - column) * BITS) - 1 : ~0ull; }
};

inline u32 code_in_run(u64 run, int index) { return run >> index * BITS & (1ull << BITS) - 1; }
inline float value_in_run(u64 run, int index, float zero, float scale, float outer) {
  return (Element::decode(code_in_run(run, index)) - zero) * scale * outer;
}
