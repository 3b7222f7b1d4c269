// The ring of stages in shared memory that the wgmma kernels work from, and the order of their tiles.
#pragma once
#include "gemm/sm90/hopper.cuh"
using namespace packed;

constexpr int CONSUMERS = QL_CONSUMERS, TILES = QL_TILES;  // A block has CONSUMERS warpgroups, and a warp TILES of 16 rows.
constexpr int STAGES = QL_STAGES;
constexpr int SPLIT = QL_SPLIT;          // The blocks of a cluster that split K.
constexpr int MULTICAST = QL_MULTICAST;  // 2 for a pair of blocks with the same B operand, of which each fetches half for both.
constexpr bool TOKENS_A = QL_TOKENS_A;   // Tokens are wgmma's A operand, and not the weights.

constexpr int SLABS = CONSUMERS * TILES, ROWS = SLABS * SLAB_ROWS;
constexpr int CONSUMER_THREADS = CONSUMERS * 128, THREADS = CONSUMER_THREADS + 128;
constexpr int OCTETS = TOKENS / 8;
constexpr int BOX = 128 / sizeof(Activation::Bits);  // columns in a swizzled row of 128 bytes

// An expert may have very few tokens, as MoT's text often does. A wide tile then takes only its first 16.
constexpr int NARROW = 16;
constexpr bool MAY_NARROW = MAPPED && TOKENS >= 128 && SPLIT == 1;

constexpr int X_MULTICAST = TOKENS_A ? 1 : MULTICAST, WEIGHT_MULTICAST = MULTICAST / X_MULTICAST;
constexpr int CLUSTER = MULTICAST * SPLIT;
static_assert((MULTICAST == 1 || SPLIT == 1) && (WEIGHT_MULTICAST == 1 || !MAPPED));
inline int multicast_rank() { return blockIdx.x % MULTICAST; }
inline int split_rank() { return blockIdx.x % SPLIT; }

// Codes that wgmma reads in place must follow each other, so their scales are copied apart.
constexpr int HEAD_BYTES = SWIZZLED ? SCALES_AT : RECORD_BYTES, TAIL_BYTES = RECORD_BYTES - HEAD_BYTES;

// A scale that spans a token of codes is used once, and so comes with a tile's last step.
constexpr bool SCALES_LAST = EIGHT_BIT && X_BLOCK_ROWS && !X_BLOCK_COLUMNS && !TOKENS_A;

struct Ring {
  Activation::Bits x[STAGES][STEP / BOX][TOKENS][BOX];
  u8 records[STAGES][SLABS][HEAD_BYTES];
  u8 tails[STAGES][SLABS][TAIL_BYTES ? TAIL_BYTES : 16];
  XScale::Bits x_scales[STAGES][X_SCALED ? TOKENS : 1];
};
struct Shared {
  union {
    Ring ring;
    float4 partial_sums[SPLIT > 1 ? TILES * OCTETS : 1][CONSUMER_THREADS];
  };
  Barrier full[STAGES], empty[STAGES];
  float4 row_terms[CONSUMERS][TOKENS_A ? ROWS / 2 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Where a column lies in a stage of x, in bytes.
constexpr int x_offset(int column) { return column / BOX * TOKENS * 128 + column % BOX * sizeof(Activation::Bits); }

struct Cursor {
  int stage = 0, phase = 0;
  Cursor next() const { return stage + 1 == STAGES ? Cursor{0, phase ^ 1} : Cursor{stage + 1, phase}; }
  void advance() { *this = next(); }
};

// One tile of y, or this block's share of its K.
struct Tile {
  Batch batch;
  int first_slab, first_step, end_step;
};

// Tiles go by bands of rows, so that the blocks running together share weights and x through L2.
template <class Work> void for_each_tile(const Problem& problem, Work work) {
  constexpr int TALLEST_BAND = 2048 / (ROWS * X_MULTICAST);
  const u32 down = ceil_div(problem.weights.n, ROWS * X_MULTICAST), band = ceil_div(down, ceil_div(down, TALLEST_BAND));
  const u32 across = ceil_div(problem.batches(), WEIGHT_MULTICAST);
  const int steps = problem.weights.steps(), rank = split_rank();
  for (u32 tile = blockIdx.x / CLUSTER; tile < down * across; tile += gridDim.x / CLUSTER) {
    const u32 top = tile / (band * across) * band, height = min(band, down - top), place = tile - top * across;
    const int first_slab = ((top + place % height) * X_MULTICAST + multicast_rank() % X_MULTICAST) * SLABS;
    const Batch batch(problem, place / height * WEIGHT_MULTICAST + multicast_rank() % WEIGHT_MULTICAST);
    work(Tile{batch, first_slab, steps * rank / SPLIT, steps * (rank + 1) / SPLIT});
    if (SPLIT > 1) break;  // the sum overwrites the ring, so a cluster gets one tile
  }
}
