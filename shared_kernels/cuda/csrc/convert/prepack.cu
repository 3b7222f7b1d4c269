// Plain layout to prepacked and back. One block moves one record.
#include "common/packed.cuh"
#include "common/plain.cuh"
using namespace packed;

constexpr int THREADS = SLAB_TILES * 32;

struct Record {
  Weights weights;
  int first_row, first_column;
  u8* bytes;

  Record(u8* data, const Plain& plain) : weights{data, plain.n, plain.k} {
    const int slab = blockIdx.x / weights.steps(), step = blockIdx.x % weights.steps();
    first_row = slab * SLAB_ROWS, first_column = step * STEP, bytes = weights.record(slab, step);
  }
  bool holds(int row, int column) const { return first_row + row < weights.n && first_column + column < weights.k; }
  int plain_row(int row) const { return weights.plain_row(first_row + row); }
  u32& word(int index) const {
    u8* vector = bytes + threadIdx.x / 32 * TILE_BYTES + (index / 4 * 32 + threadIdx.x % 32) * 16;
    return reinterpret_cast<u32*>(vector)[index % 4];
  }
  int scale_shift(int row) const { return SHIFTED_SCALES ? max(254 - E8M0::encode(weights.row_scales()[first_row + row]), 0) : 0; }
  Scale::Bits* scales() const { return reinterpret_cast<Scale::Bits*>(bytes + SCALES_AT); }
  u8* zeros() const { return bytes + ZEROS_AT; }
};

using Code = Element::Bits;
constexpr int PIECE = WIDE ? 16 : SAME<Element, E2M1> ? 1 : 2;  // bits that stay together
constexpr u32 PIECE_MASK = (1 << PIECE) - 1;

// Calls visit(row, column, code_bit, word, word_bit) for every piece of this thread's codes.
// Both directions go through it, which makes them inverses.
template <class Visit> void for_each_piece(Visit visit) {
  const int tile = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int at = 0; at < 16 * WORDS; at += PIECE)
#pragma unroll
    for (int half = 0; half < 2; half++)
      visit(tile * TILE_ROWS + row_of(lane, at / BITS), column_of(lane, at / BITS, half), at % BITS, at / 16,
            shuffled_bit(16 * half + at % 16));
}

inline Code& wide_code(const Plain& plain, int row, int column) { return reinterpret_cast<Code*>(&plain.codes(row, 0))[column]; }

inline bool has_nan(const Plain& plain, int row) {
  constexpr u64 EACH_BYTE = 0x0101010101010101;
  u64 carries = 0;  // only a magnitude of all ones carries into its sign
  for (int column = 0; column < plain.k; column += RUN) carries |= (plain.load_run(row, column) & 0x7F * EACH_BYTE) + EACH_BYTE;
  return carries & 0x80 * EACH_BYTE;
}

// What follows the records. One thread takes one row, before `pack` runs.
extern "C" __global__ void __launch_bounds__(THREADS) pack_rows(Plain plain, u8* data) {
  const Weights weights{data, plain.n, plain.k};
  const int packed_row = blockIdx.x * THREADS + threadIdx.x, row = weights.plain_row(packed_row);
  if (packed_row >= weights.slabs() * SLAB_ROWS) return;
  const bool held = row < plain.n;
  Scale::Bits scale = held ? plain.scale_at(row, 0) : 0;
  for (int column = 0; SHIFTED_SCALES && held && column < plain.k; column += GROUP) scale = max(scale, plain.scale_at(row, column));
  weights.row_scales()[packed_row] = OUTER_SCALE && held ? plain.outer_at(row) : Scale::decode(scale);
  weights.row_bytes()[packed_row] = !held ? 0 : ROW_NAN ? has_nan(plain, row) : ZERO_POINT ? plain.zero_at(row, 0) + Element::MIDDLE : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) pack(Plain plain, u8* data) {
  __shared__ Code codes[SLAB_ROWS][STEP];
  const Record record(data, plain);
  for (int i = threadIdx.x * RUN; i < SLAB_ROWS * STEP; i += THREADS * RUN) {
    const int row = i / STEP, column = i % STEP;
    const int from_row = record.plain_row(row), from_column = record.first_column + column;
    const u64 run = !WIDE && record.holds(row, column) ? plain.load_run(from_row, from_column) : 0;
    for (int j = 0; j < RUN; j++) {
      if constexpr (WIDE) codes[row][column + j] = record.holds(row, column + j) ? wide_code(plain, from_row, from_column + j) : 0;
      else codes[row][column + j] = code_in_run(run, j) ^ CODE_FLIP;
    }
  }
  __syncthreads();
  u32 words[WORDS] = {};
  for_each_piece([&](int row, int column, int code_bit, int word, int word_bit) {
    words[word] |= (codes[row][column] >> code_bit & PIECE_MASK) << word_bit;
  });
#pragma unroll
  for (int i = 0; i < WORDS; i++) record.word(i) = words[i];

  for (int i = threadIdx.x; i < GROUPS * SLAB_ROWS; i += THREADS) {
    const int row = record.plain_row(i % SLAB_ROWS), column = record.first_column + i / SLAB_ROWS * GROUP;
    const bool held = row < plain.n && column < plain.k;
    if (i % SCALE_ROWS == 0) record.scales()[i / SCALE_ROWS] = held ? plain.scale_at(row, column) + record.scale_shift(i % SLAB_ROWS) : 0;
    if (ZERO_POINT) record.zeros()[i] = held ? plain.zero_at(row, column) + Element::MIDDLE : 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) unpack(Plain plain, u8* data) {
  __shared__ Code codes[SLAB_ROWS][STEP];
  const Record record(data, plain);
  for_each_piece([&](int row, int column, int code_bit, int word, int word_bit) {
    const Code earlier = code_bit ? codes[row][column] : 0;
    codes[row][column] = earlier | (record.word(word) >> word_bit & PIECE_MASK) << code_bit;
  });
  __syncthreads();
  for (int i = threadIdx.x * RUN; i < SLAB_ROWS * STEP; i += THREADS * RUN) {
    const int row = i / STEP, column = i % STEP;
    if (!record.holds(row, column)) continue;
    const int to_row = record.plain_row(row), to_column = record.first_column + column;
    u64 run = 0;
    for (int j = 0; j < RUN; j++) {
      if constexpr (!WIDE) run |= u64(codes[row][column + j] ^ CODE_FLIP) << j * BITS;
      else if (record.holds(row, column + j)) wide_code(plain, to_row, to_column + j) = codes[row][column + j];
    }
    if (!WIDE) plain.store_run(to_row, to_column, run);
  }

  for (int i = threadIdx.x; i < max(GROUPS, 1) * SLAB_ROWS; i += THREADS) {
    const int packed_row = record.first_row + i % SLAB_ROWS, row = record.plain_row(i % SLAB_ROWS);
    const int column = record.first_column + i / SLAB_ROWS * GROUP;
    if (row >= plain.n || column >= plain.k || (!GROUPED && column != 0)) continue;
    plain.scale_at(row, column) = GROUPED ? record.scales()[i / SCALE_ROWS] - record.scale_shift(i % SLAB_ROWS)
                                          : Scale::encode(record.weights.row_scales()[packed_row]);
    if (ZERO_POINT) plain.zero_at(row, column) = (GROUPED ? record.zeros()[i] : record.weights.row_bytes()[packed_row]) - Element::MIDDLE;
    if (OUTER_SCALE && column == 0) plain.outer_at(row) = record.weights.row_scales()[packed_row];
  }
}

// As overlap.cuh explains, this follows `pack`, and precedes the first use of a prepack that the framework has moved.
extern "C" __global__ void separate() {}
