// The ring of stages in shared memory that the wgmma kernels work from.
#pragma once
#include "gemm/sm90/hopper.cuh"
using namespace packed;

constexpr int CONSUMERS = QL_CONSUMERS, TILES = QL_TILES;  // A block has CONSUMERS warpgroups, and a warp TILES of 16 rows.
constexpr int STAGES = QL_STAGES;
constexpr int SPLIT = QL_SPLIT;               // The blocks of a cluster that split K.
constexpr int K_GROUPS = QL_K_GROUPS;         // A block has so many sets of consumers, which take its steps in turns.
constexpr bool STREAM_K = QL_STREAM_K;        // Blocks share the steps of the last tiles evenly.
constexpr bool HALVES = QL_HALVES;            // A block sums each half of K apart, and so gets the bits of a SPLIT of 2.
constexpr bool SHORT_TAIL = QL_SHORT_TAIL;    // The tiles of a last round that would leave half the blocks idle are cut in two, by rows.
constexpr bool INBOX_APART = QL_INBOX_APART;  // Otherwise the sums of a split K overwrite the ring.
constexpr int MULTICAST = QL_MULTICAST;       // 2 for a pair of blocks with the same B operand, of which each fetches half for both.
constexpr bool TOKENS_A = QL_TOKENS_A;        // Tokens are wgmma's A operand, and not the weights.

constexpr int SLABS = CONSUMERS * TILES, ROWS = SLABS * SLAB_ROWS;
constexpr int ROW_THREADS = CONSUMERS * 128, CONSUMER_THREADS = K_GROUPS * ROW_THREADS, THREADS = CONSUMER_THREADS + 128;
constexpr int OCTETS = TOKENS / 8, K_PARTS = SPLIT * K_GROUPS;
constexpr int BOX = 128 / sizeof(Activation::Bits);  // columns in a swizzled row of 128 bytes

// An expert may have very few tokens, as MoT's text often does. A wide tile then takes only its first 16.
constexpr int NARROW = 16;
constexpr bool MAY_NARROW = MAPPED && TOKENS >= 128 && K_PARTS == 1;

constexpr int X_MULTICAST = TOKENS_A ? 1 : MULTICAST, WEIGHT_MULTICAST = MULTICAST / X_MULTICAST;
constexpr int CLUSTER = MULTICAST * SPLIT;
static_assert((K_PARTS > 1) + STREAM_K + HALVES <= 1 && (MULTICAST == 1 || K_PARTS == 1));
static_assert(!MAPPED || !(STREAM_K || WEIGHT_MULTICAST > 1));
static_assert(!SHORT_TAIL || (TOKENS_A && TILES == 2 && !STREAM_K));
// A set of consumers has stages of its own, and takes one before it lets go of another.
static_assert(STAGES % K_GROUPS == 0 && STAGES >= 2 * K_GROUPS);
inline int multicast_rank() { return blockIdx.x % MULTICAST; }
inline int split_rank() { return blockIdx.x % SPLIT; }

// Codes that wgmma reads in place must follow each other, so their scales are copied apart.
constexpr int HEAD_BYTES = SWIZZLED ? SCALES_AT : RECORD_BYTES, TAIL_BYTES = RECORD_BYTES - HEAD_BYTES;

// A scale that spans a token is used once, and so comes with a tile's last step.
constexpr bool SCALES_LAST = X_BLOCK_ROWS && !X_BLOCK_COLUMNS && !TOKENS_A;

struct Ring {
  Activation::Bits x[STAGES][STEP / BOX][TOKENS][BOX];
  u8 records[STAGES][SLABS][HEAD_BYTES];
  u8 tails[STAGES][SLABS][TAIL_BYTES ? TAIL_BYTES : 16];
  XScale::Bits x_scales[STAGES][X_SCALED ? TOKENS : 1];
};
// Of each part of a split K, the sums that this block adds up.
constexpr int INBOX_OCTETS = ceil_div(OCTETS, SPLIT);
using Inbox = float4[K_PARTS][TILES][INBOX_OCTETS][ROW_THREADS];
struct Shared {
  union {
    Ring ring;
    Either<(K_PARTS > 1 && !INBOX_APART), Inbox, float4> over_ring;
  };
  Either<INBOX_APART, Inbox, float4> apart;
  Barrier full[STAGES], empty[STAGES], received;
  float4 row_terms[CONSUMERS][TOKENS_A ? ROWS / 2 : 1];

  Inbox& inbox() { return INBOX_APART ? reinterpret_cast<Inbox&>(apart) : reinterpret_cast<Inbox&>(over_ring); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Where a column lies in a stage of x, in bytes.
constexpr int x_offset(int column) { return column / BOX * TOKENS * 128 + column % BOX * sizeof(Activation::Bits); }

template <int STRIDE> struct Cursor {
  int stage = 0, phase = 0;
  Cursor next() const {
    return stage + STRIDE >= STAGES ? Cursor{STRIDE > 1 ? stage + STRIDE - STAGES : 0, phase ^ 1} : Cursor{stage + STRIDE, phase};
  }
  void advance() { *this = next(); }
};
