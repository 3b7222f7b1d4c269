// y = x @ W^T on mma.sync, for sm_80 and up, with 16-bit or 8-bit x. A block has one tile of y and all of
// its K, so there are no atomics and no workspace. Its warps share a ring of stages, and divide the tile's
// rows and each stage's K. Codes enter the tensor cores unscaled, unless their scale joins them for free.
#include "gemm/mma.cuh"
#include "gemm/outputs.cuh"
using namespace packed;

constexpr int TILES = QL_TILES;  // A warp takes this many tiles of 16 rows, by all of the block's tokens.
constexpr int ROW_WARPS = QL_ROW_WARPS, K_WARPS = QL_K_WARPS;
constexpr int STAGES = QL_STAGES, STEPS = QL_STEPS;  // A stage holds STEPS steps of the prepack.
constexpr int RESIDENT = QL_RESIDENT;                // The blocks that should fit one SM.

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS, BLOCK_TILES = TILES * ROW_WARPS, ROWS = BLOCK_TILES * TILE_ROWS, OCTETS = TOKENS / 8;
// Warps take K in slices of four fragments, which are 128 bytes of each token.
constexpr int ITEM = sizeof(Activation::Bits), SLICE = 128 / ITEM, STEP_SLICES = STEP / SLICE, SLICES = STEPS * STEP_SLICES;
constexpr int GROUP_FRAGMENTS = GROUP < SLICE ? 4 * GROUP / SLICE : 4;
static_assert(SLICES % K_WARPS == 0);

// As on wgmma, weights are rounded with their scales only for plain 16-bit x and results.
constexpr bool ROUNDS = WeightDecoder::FUSED && GROUPED && !X_SCALED && sizeof(Output::Bits) == 2;
constexpr bool SCALES_SUMS = SCALED_AFTER && !ROUNDS;
using Decoder = Either<ROUNDS, WeightDecoder, ExactDecoder>;
// What has a scale of its own gets a fresh sum. So does FP8, whose tensor cores keep only some 14 bits of a running one.
constexpr bool FRESH = SCALES_SUMS || X_BLOCK_COLUMNS || SAME<Activation, E4M3>;
using Sum = Either<SAME<Activation, Int8>, int, float>;
using Total = Either<FRESH, float, Sum>;

// An integer that starts from these bits stays a float of the same exponent. Converting it would be four times slower.
constexpr Sum FRESH_START = SAME<Sum, int> ? 0x4B400000 : 0;
inline float value_of_fresh(int sum) { return __int_as_float(sum) - __int_as_float(FRESH_START); }
inline float value_of_fresh(float sum) { return sum; }

// Everything is copied in chunks of 16 bytes. A tile's tail is its scales by groups, then its zero points.
constexpr int SCALE_CHUNKS = sizeof(ScalePair) / 2, TAIL_CHUNKS = GROUPS * (SCALE_CHUNKS + ZERO_POINT);
struct alignas(128) Stage {
  uint4 x[SLICES][TOKENS][8];  // A token's chunks are swizzled, for ldmatrix.
  u8 codes[STEPS][BLOCK_TILES][TILE_BYTES];
  uint4 tails[STEPS][BLOCK_TILES][GROUPED ? TAIL_CHUNKS : 1];
  uint2 x_scales[STEPS][X_BLOCK_COLUMNS ? TOKENS / 2 : 1];  // For each token, the aligned word that holds its scale.
};
union Shared {
  Stage stages[STAGES];
  float4 partial_sums[K_WARPS > 1 ? K_WARPS - 1 : 1][K_WARPS > 1 ? BLOCK_TILES * OCTETS : 1][32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A thread's share of copying one part of each stage, which advances by STRIDE bytes from stage to stage.
// Its chunk of pass p is the (threadIdx.x + p * THREADS)th. Running pointers cannot be derived anew by the
// compiler, which would spend more instructions on that than on the tensor cores.
template <int CHUNKS, int STRIDE, bool GAPS = false> struct Copies {
  static constexpr int PASSES = ceil_div(CHUNKS, THREADS);
  const u8* sources[PASSES];  // With GAPS, a negative one gets zeros.

  template <class Source> explicit Copies(Source source_of) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) sources[pass] = source_of(threadIdx.x + pass * THREADS);
  }

  void start(void* to) {
    for_each_index<PASSES>([&](auto pass) {
      if ((pass + 1) * THREADS <= CHUNKS || threadIdx.x < CHUNKS % THREADS)
        copy_async_at<pass * THREADS * 16, 0, GAPS>(shared_address(to) + threadIdx.x * 16, sources[pass]);
      sources[pass] += STRIDE;
    });
  }

  // For the stage that K ends in.
  template <class Bytes> void start_ragged(void* to, Bytes bytes_left_at) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      if (const u32 chunk = threadIdx.x + pass * THREADS; chunk < CHUNKS)
        copy_async(static_cast<uint4*>(to) + chunk, sources[pass], i64(sources[pass]) < 0 ? 0 : max(min(bytes_left_at(chunk), 16), 0));
  }
};

struct WeightFetcher {
  static constexpr int CODES = TILE_BYTES / 16, TAILS = GROUPED ? TAIL_CHUNKS : 1;
  Copies<STEPS * BLOCK_TILES * CODES, STEPS*(PLAIN ? STEP : RECORD_BYTES)> codes;
  Copies<STEPS * BLOCK_TILES * TAILS, STEPS * RECORD_BYTES> tails;
  int columns_left;

  // `place(tile, chunk)` is where one of a tile's COUNT chunks lies in its record. Tiles past the end repeat the last.
  template <int COUNT, class Place> static auto in_records(const Weights& weights, int first_tile, Place place) {
    return [=](u32 chunk) {
      const u32 tile = min(first_tile + chunk / COUNT % BLOCK_TILES, weights.slabs() * SLAB_TILES - 1);
      return weights.record(tile / SLAB_TILES, chunk / COUNT / BLOCK_TILES) + place(tile % SLAB_TILES, chunk % COUNT);
    };
  }
  static u32 place_of_tail(u32 tile, u32 chunk) {
    if (chunk >= GROUPS * SCALE_CHUNKS) return ZEROS_AT + ((chunk - GROUPS * SCALE_CHUNKS) * SLAB_TILES + tile) * 16;
    return SCALES_AT + ((chunk / SCALE_CHUNKS * SLAB_TILES + tile) * SCALE_CHUNKS + chunk % SCALE_CHUNKS) * 16;
  }

  // Plain codes land where the prepack has them.
  static int plain_column(u32 chunk) { return chunk / CODES / BLOCK_TILES * STEP + (chunk ^ chunk / 8) % 8 * 16; }
  static auto in_rows(const Problem& problem, int first_tile) {
    return [&problem, first_tile](u32 chunk) {
      const int line = chunk / 8 % TILE_ROWS, row = (first_tile + chunk / CODES % BLOCK_TILES) * TILE_ROWS + line % 8 * 2 + line / 8;
      return problem.weights.data + min(row, problem.weights.n - 1) * problem.plain.stride + plain_column(chunk);
    };
  }
  static auto codes_of(const Batch& batch, int first_tile) {
    if constexpr (PLAIN) return in_rows(batch.problem, first_tile);
    else return in_records<CODES>(batch.weights, first_tile, [](u32 tile, u32 chunk) { return tile * TILE_BYTES + chunk * 16; });
  }

  WeightFetcher(const Batch& batch, int first_tile)
      : codes(codes_of(batch, first_tile)),
        tails(in_records<TAILS>(batch.weights, first_tile, place_of_tail)),
        columns_left(batch.weights.k) {}

  void start(Stage& stage) {
    if (columns_left >= STEPS * STEP) {
      codes.start(stage.codes);
      if (GROUPED && !PLAIN) tails.start(stage.tails);
    } else if (columns_left > 0) {
      auto in_step = [&](u32 step) { return int(step) * STEP < columns_left ? 16 : 0; };
      codes.start_ragged(stage.codes,
                         [&](u32 chunk) { return PLAIN ? columns_left - plain_column(chunk) : in_step(chunk / CODES / BLOCK_TILES); });
      if (GROUPED && !PLAIN) tails.start_ragged(stage.tails, [&](u32 chunk) { return in_step(chunk / TAILS / BLOCK_TILES); });
    }
    columns_left -= STEPS * STEP;
  }
};

constexpr int X_SCALES_IN_WORD = 4 / sizeof(XScale::Bits);  // cp.async cannot gather single bytes.

struct TokenFetcher {
  static constexpr int SCALE_PASSES = ceil_div(STEPS * TOKENS, THREADS);
  const Problem& problem;
  Copies<SLICES * TOKENS * 8, SLICES * 128, true> x;
  int scaled_sources[SCALE_PASSES], first_step = 0;

  static int column(u32 chunk) { return (chunk / 8 / TOKENS * 8 + (chunk ^ chunk / 8) % 8) * 16; }  // in bytes

  explicit TokenFetcher(const Batch& batch)
      : problem(batch.problem), x([&](u32 chunk) {
          const int row = batch.source(chunk / 8 % TOKENS);
          return reinterpret_cast<const u8*>(row < 0 ? 1ull << 63 : u64(batch.problem.x + row * batch.problem.x_stride) + column(chunk));
        }) {
#pragma unroll
    for (int pass = 0; X_BLOCK_COLUMNS && pass < SCALE_PASSES; pass++)
      scaled_sources[pass] = max(batch.source((threadIdx.x + pass * THREADS) % TOKENS), 0) & -X_SCALES_IN_WORD;
  }

  void start(Stage& stage) {
    const int columns_left = problem.weights.k - first_step * STEP;
    if (columns_left >= STEPS * STEP) x.start(stage.x);
    else if (columns_left > 0) x.start_ragged(stage.x, [&](u32 chunk) { return columns_left * ITEM - column(chunk); });
#pragma unroll
    for (int pass = 0; X_BLOCK_COLUMNS && pass < SCALE_PASSES; pass++) {
      const int index = threadIdx.x + pass * THREADS, step = index / TOKENS;
      const auto* scale = problem.x_scales + i64(first_step + step) * problem.x_scales_stride + scaled_sources[pass];
      if (step < STEPS && step * STEP < columns_left) copy_word_async(reinterpret_cast<u32*>(stage.x_scales) + index, scale);
    }
    first_step += STEPS;
  }
};

// A lane's share of one tile's slice, from the first of its words on.
inline LaneCodes load_slice(const u8* tile, int part, int lane) {
  constexpr int COUNT = WORDS / STEP_SLICES;
  LaneCodes codes;
  if constexpr (SWIZZLED) {
    codes.load_fragments(tile, lane);
  } else if constexpr (COUNT % 4 == 0) {
    codes.load(tile + part * COUNT * 128, lane, 0, COUNT / 4);
  } else {  // Six-bit slices meet in the middle of a vector.
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
      const u32 piece = part * COUNT / 2 + i;
      reinterpret_cast<uint2*>(codes.words)[i] = reinterpret_cast<const uint2*>(tile)[piece / 2 * 64 + lane * 2 + piece % 2];
    }
  }
  return codes;
}

struct Warp {
  const int first_block_tile, lane = threadIdx.x % 32, index = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_tile = index % ROW_WARPS * TILES, k_rank = index / ROW_WARPS;
  const int first_row = (first_block_tile + first_tile) * TILE_ROWS + lane / 4 * 2;
  Decoder decode[TILES];
  Total totals[TILES][OCTETS][4] = {};

  // The scales of a lane's two tokens in one octet.
  float2 x_scales(const Batch& batch, const Stage& stage, int step, int octet) const {
    if (!X_BLOCK_COLUMNS) return {1, 1};
    auto decode = [&](u32 word, int i) {
      return XScale::decode(XScale::Bits(word >> u32(batch.source(8 * octet + lane % 4 * 2 + i)) % X_SCALES_IN_WORD * 8));
    };
    const uint2 words = stage.x_scales[step][4 * octet + lane % 4];
    return {decode(words.x, 0), decode(words.y, 1)};
  }

  ScalePair plain_scales(const Problem& problem, int tile, int step) const {
    ScalePair pair;
#pragma unroll
    for (int i = 0; i < 2 / SCALE_ROWS; i++) pair.bits[i] = Scale::encode(*problem.plain_scale(first_row + tile * TILE_ROWS + i, step));
    return pair;
  }

  void multiply(const Batch& batch, const Stage& stage, int first_step, u32 slice) {
    // The fragments of a fresh sum are decoded together, and otherwise as few as one ldmatrix serves.
    constexpr int HELD = FRESH && GROUP_FRAGMENTS == 4 ? 4 : 2, RUN = GROUP_FRAGMENTS < HELD ? GROUP_FRAGMENTS : HELD;
    const int step = slice / STEP_SLICES, part = slice % STEP_SLICES;
    LaneCodes codes[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) codes[t] = load_slice(stage.codes[step][first_tile + t], part, lane);

#pragma unroll
    for (int first = 0; first < 4; first += HELD) {
      u32 fragments[HELD][TILES][4];
      ScalePair scales[HELD / RUN][TILES];
#pragma unroll
      for (int i = 0; i < HELD * TILES; i++) {
        const int f = i / TILES, t = i % TILES;
        if (GROUPED && f % RUN == 0) {
          const uint4* tail = stage.tails[step][first_tile + t];
          const int group = part * SLICE / GROUP + (first + f) / GROUP_FRAGMENTS, pair = group * 8 + lane / 4;
          scales[f / RUN][t] = PLAIN ? plain_scales(batch.problem, t, first_step + step) : reinterpret_cast<const ScalePair*>(tail)[pair];
          load_group(decode[t], scales[f / RUN][t], ZERO_POINT ? reinterpret_cast<const u16*>(tail + GROUPS * SCALE_CHUNKS)[pair] : 0);
        }
#pragma unroll
        for (int pair = 0; pair < 4; pair++) fragments[f][t][pair] = decode[t](codes[t], 4 * (first + f) + pair);
      }

#pragma unroll
      for (int o = 0; o < OCTETS; o++) {
        u32 x[HELD / 2][4];
#pragma unroll
        for (int f = 0; f < HELD; f += 2) load_fragment(x[f / 2], &stage.x[slice][8 * o + lane % 8][2 * (first + f) + lane / 8 ^ lane % 8]);
        const float2 tokens = x_scales(batch, stage, step, o);
#pragma unroll
        for (int run = 0; run < HELD / RUN; run++) {
#pragma unroll
          for (int t = 0; t < TILES; t++) {
            Sum fresh[4] = {FRESH_START, FRESH_START, FRESH_START, FRESH_START};
#pragma unroll
            for (int f = run * RUN; f < (run + 1) * RUN; f++) {
              if constexpr (FRESH) mma(fresh, fragments[f][t], x[f / 2] + f % 2 * 2);
              else mma(totals[t][o], fragments[f][t], x[f / 2] + f % 2 * 2);
            }
#pragma unroll
            for (int i = 0; FRESH && i < 4; i++) {
              const float rows = SCALES_SUMS ? scales[run][t][i / 2] : 1;
              totals[t][o][i] += value_of_fresh(fresh[i]) * (rows * (i % 2 ? tokens.y : tokens.x));
            }
            if (FRESH) pin(totals[t][o]);  // Or the compiler would put that off, and spill the fresh sums.
          }
        }
      }
    }
  }

  // The warps that split K take the fragments of y in turns, and add them up in a fixed order.
  void finish(Shared& shared, const Batch& batch) const {
    Outputs outputs[TILES];
    int slots[OCTETS][2];
    float units[OCTETS][2];
#pragma unroll
    for (int t = 0; t < TILES; t++) outputs[t] = Outputs(batch, first_row + t * TILE_ROWS);
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      slots[i / 2][i % 2] = batch.slot(token), units[i / 2][i % 2] = Decoder::UNIT * batch.token_scale(token);
    }
    auto own = [&](int i) {
      const auto& total = totals[i / OCTETS][i % OCTETS];
      return float4{float(total[0]), float(total[1]), float(total[2]), float(total[3])};
    };
    if (K_WARPS > 1) {
      __syncthreads();  // The ring has been read.
#pragma unroll
      for (int i = 0; i < TILES * OCTETS; i++)
        if (i % K_WARPS != k_rank) shared.partial_sums[k_rank - (k_rank > i % K_WARPS)][first_tile * OCTETS + i][lane] = own(i);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < TILES * OCTETS; i++) {
      if (i % K_WARPS != k_rank) continue;
      float4 sum = own(i);
#pragma unroll
      for (int other = 0; other < K_WARPS - 1; other++) {
        const float4 part = shared.partial_sums[other][first_tile * OCTETS + i][lane];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      outputs[i / OCTETS].store(batch.problem, slots[i % OCTETS][0], {sum.x, sum.z}, units[i % OCTETS][0]);
      outputs[i / OCTETS].store(batch.problem, slots[i % OCTETS][1], {sum.y, sum.w}, units[i % OCTETS][1]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_mma_tiles(const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  constexpr bool WEIGHTS_FIRST = QL_ARCH >= 90 && !MAPPED && !PLAIN;  // They stream while x waits for the previous kernel.
  if (!WEIGHTS_FIRST) wait_for_previous_kernel();
  let_next_kernel_start();
  // Tiles go by bands of rows, so that the blocks running together share weights and x through L2.
  const u32 band = ceil_div(ceil_div(problem.weights.n, ROWS), gridDim.y);
  const int first_tile = (blockIdx.y * band + blockIdx.x % band) * BLOCK_TILES, steps = problem.weights.steps();
  if (first_tile * TILE_ROWS >= problem.weights.n || blockIdx.x / band >= problem.batches()) return;
  const Batch batch(problem, blockIdx.x / band);

  WeightFetcher weights(batch, first_tile);
  TokenFetcher tokens(batch);
  if (WEIGHTS_FIRST) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) weights.start(shared.stages[stage]);
    wait_for_previous_kernel();
  }
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++) {
    if (!WEIGHTS_FIRST) weights.start(shared.stages[stage]);
    tokens.start(shared.stages[stage]);
    commit_copies();
  }

  Warp warp{first_tile};
#pragma unroll
  for (int t = 0; t < TILES; t++) load_row(warp.decode[t], batch.row_zeros(warp.first_row + t * TILE_ROWS));

  int stage = 0, previous = STAGES - 1;
#pragma unroll 1
  for (int first_step = 0; first_step < steps; first_step += STEPS) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    weights.start(shared.stages[previous]);
    tokens.start(shared.stages[previous]);
    commit_copies();
#pragma unroll(TILES* TOKENS >= 128 ? 1 : SLICES)  // Two wide slices at once would spill.
    for (int i = 0; i < SLICES / K_WARPS; i++) {
      const u32 slice = warp.k_rank * (SLICES / K_WARPS) + i;
      if (STEPS == 1 || first_step + slice / STEP_SLICES < steps) warp.multiply(batch, shared.stages[stage], first_step, slice);
    }
    previous = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  warp.finish(shared, batch);
}
