// The warpgroup that fills the ring: by TMA, or for the scattered rows of a mapping by all its threads.
// Beside running wgmma its instructions are slow, and the consumers soon wait for them. So the work is
// spread over the warps, and whole warps walk the tiles and elect a lane for each TMA copy: under any
// other branch the compiler wraps the copy in a loop over lanes.
#pragma once
#include "gemm/sm90/schedule.cuh"

struct Producer {
  // Several sets of consumers outrun one warp, so two warps then take the steps in turns.
  static constexpr int WAYS = K_GROUPS > 1 && !MAPPED && !PLAIN ? 2 : 1;
  static constexpr int WEIGHT_WARPS = 2 / WAYS, SCALE_WARP = 2, X_WARP = 4 / WAYS - 1;
  static_assert(STAGES % WAYS == 0);
  static constexpr bool PLAIN_TAILS = PLAIN && GROUPED;
  static constexpr int ARRIVALS = WEIGHT_WARPS + (MAPPED ? 128 : 1) + 32 * PLAIN_TAILS;  // that fill a stage
  static constexpr int SCALE = sizeof(XScale::Bits), ITEM = sizeof(Activation::Bits);
  static constexpr bool TOKEN_SCALES = X_BLOCK_COLUMNS || SCALES_LAST;
  static constexpr bool READ_ONCE = TOKENS <= 32;  // A narrow tile is nearly always the only one across.

  const Problem& problem;
  const TensorMaps& maps;
  Shared& shared;
  const int thread = threadIdx.x - CONSUMER_THREADS, index = __shfl_sync(~0u, thread / 32, 0), warp = index / WAYS, way = index % WAYS;
  Cursor<WAYS> at = {way};
  int ahead = -1;  // Under a mapping, the steps to come whose weights are on their way already.

  void run() {
    if (warp == X_WARP) prefetch(maps.x()), prefetch(maps.last_of_x());
    if constexpr (MAPPED) {
      for_each_tile(problem, [&](const Tile& tile) {
        if (ahead < 0) fetch_ahead(tile), wait_for_previous_kernel();
        fetch_mapped(tile);
      });
      commit_copies();
      wait_for_copies<0>();
    } else if (warp < WEIGHT_WARPS) {  // A prepack streams while x still waits for the previous kernel.
      if (PLAIN) prefetch(maps.plain_weights()), wait_for_previous_kernel();
      for_each_tile(problem, [&](const Tile& tile) { for_each_step(tile, [&](int step) { fetch_weights(tile, step); }); });
    } else if (warp == X_WARP) {
      for_each_tile(problem, [&](const Tile& tile) {
        const int first = tile.batch.first, scale_bytes = min(TOKENS, max(problem.x_scales_stride - first, 0)) * SCALE;
        // TMA takes longer to fill rows with zeros than to fetch them, and no result of theirs is stored.
        const bool last = X_MULTICAST == 1 && first + TOKENS > problem.tokens;
        const TensorMap& map = last ? maps.last_of_x() : maps.x();
        const int rows = last ? u32(problem.tokens - 1) % TOKENS + 1 : TOKENS;
        wait_for_previous_kernel();
        for_each_step(tile, [&](int step) { fetch_x(map, first, rows, step, needs_scales(tile, step) ? scale_bytes : 0); });
      });
    } else if (PLAIN_TAILS) {
      wait_for_previous_kernel();
      for_each_tile(problem, [&](const Tile& tile) { for_each_step(tile, [&](int step) { fetch_plain_scales(tile, step); }); });
      commit_copies();
      wait_for_copies<0>();
    }
  }

  template <class Fill> void for_each_step(const Tile& tile, Fill fill) {
#pragma unroll 1
    for (int step = tile.first_step + way; step < tile.end_step; step += WAYS, at.advance()) {
      shared.empty[at.stage].wait(at.phase ^ 1);
      fill(step);
    }
  }

  static bool needs_scales(const Tile& tile, int step) { return TOKEN_SCALES && (X_BLOCK_COLUMNS || step + K_GROUPS >= tile.end_step); }
  const XScale::Bits* x_scales(int step, int token) const {
    return problem.x_scales + (X_BLOCK_COLUMNS ? i64(step) * problem.x_scales_stride : 0) + token;
  }

  void fetch_weights(const Tile& tile, int step) {
    if (!elected()) return;
    constexpr int SHARE = ceil_div(SLABS, WEIGHT_WARPS), PART = HEAD_BYTES / WEIGHT_MULTICAST;
    constexpr auto copy_head = WEIGHT_MULTICAST > 1 ? multicast_bytes : READ_ONCE ? stream_bytes : copy_bytes;
    const int mine = multicast_rank() % WEIGHT_MULTICAST * PART;
    const int share = tile.is_short ? SHARE / 2 : SHARE, first = warp * share;
    const int count = SLABS % WEIGHT_WARPS ? min(share, SLABS - first) : share;
    const Weights& weights = tile.batch.weights;
    Barrier& full = shared.full[at.stage];
    full.arrive_expecting(count * (PLAIN ? HEAD_BYTES : RECORD_BYTES));
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
      if (i >= count) break;
      const int slab = min(tile.first_slab + first + i, weights.slabs() - 1);
      u8* const head = shared.ring.records[at.stage][first + i] + mine;
      if constexpr (PLAIN) {
        copy_tiles<WEIGHT_MULTICAST>(head, maps.plain_weights(), step * STEP, slab * SLAB_TILES + mine / TILE_BYTES, full);
      } else {
        const u8* record = weights.record(slab, step);
        copy_head(head, record + mine, PART, full);
        if (TAIL_BYTES) copy_bytes(shared.ring.tails[at.stage][first + i], record + HEAD_BYTES, TAIL_BYTES, full);
      }
    }
  }

  // While x's quantizer runs, the first weights can stream. At any other time they would hold up x.
  void fetch_ahead(const Tile& tile) {
    ahead = X_SCALED && problem.mapping.settled ? min(tile.end_step - tile.first_step, STAGES) : 0;
#pragma unroll 1
    for (; warp < WEIGHT_WARPS && at.stage < ahead; at.stage++) fetch_weights(tile, tile.first_step + at.stage);
    at.stage = 0;
  }
  void fetch_expert(const Tile& tile, int step) {
    if (ahead) ahead--;
    else fetch_weights(tile, step);
  }

  void fetch_plain_scales(const Tile& tile, int step) {
    float* tails = reinterpret_cast<float*>(shared.ring.tails[at.stage]);
#pragma unroll
    for (int first = 0; first < ROWS / SCALE_ROWS; first += 32) {
      const int index = first + thread % 32;
      copy_word_async(tails + index, problem.plain_scale(tile.first_slab * SLAB_ROWS + index * SCALE_ROWS, step));
    }
    shared.full[at.stage].arrive_after_copies<false>();
  }

  void fetch_x(const TensorMap& map, int first, int rows, int step, int scale_bytes) {
    if (!elected()) return;
    const int mine = multicast_rank() % X_MULTICAST * (TOKENS / X_MULTICAST);
    Barrier& full = shared.full[at.stage];
    full.arrive_expecting(rows * STEP * ITEM + scale_bytes);
#pragma unroll
    for (int box = 0; box < STEP / BOX; box++)
      copy_box<X_MULTICAST>(shared.ring.x[at.stage][box][mine], map, step * STEP + box * BOX, first + mine, full);
    if (scale_bytes) copy_bytes(shared.ring.x_scales[at.stage], x_scales(step, first), scale_bytes, full);
  }

  // Eight threads gather a token's 128 bytes, so a pass takes 16 tokens.
  static constexpr int PASSES = TOKENS / 16;

  void fetch_mapped(const Tile& tile) {
    const int first = __shfl_sync(~0u, tile.batch.source(0), 0);
    int sources[PASSES];
    bool in_a_row = first >= 0, few = true;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      sources[pass] = tile.batch.source(16 * pass + thread / 8);
      in_a_row &= sources[pass] < 0 || sources[pass] == first + 16 * pass + thread / 8;
      few &= pass == 0 || sources[pass] < 0;
    }
    if (MAY_NARROW && all_producers(few)) gather<1>(tile, sources);
    else if (TOKENS >= 64 && all_producers(in_a_row)) fetch_run(tile, first);
    else gather<PASSES>(tile, sources);
  }

  void fetch_scale(int token, int source, int step) {
    if (SCALE == 4) copy_word_async(&shared.ring.x_scales[at.stage][token], x_scales(step, source));
    else shared.ring.x_scales[at.stage][token] = *x_scales(step, source);
  }
  void arrive_after_copies() { shared.full[at.stage].arrive_after_copies<TOKEN_SCALES && SCALE != 4>(); }

  // Tokens in a row, such as an image's, are left to TMA.
  void fetch_run(const Tile& tile, int first) {
    if (warp < WEIGHT_WARPS) return for_each_step(tile, [&](int step) { fetch_expert(tile, step); });
    if (warp == X_WARP) return for_each_step(tile, [&](int step) { fetch_x(maps.x(), first, TOKENS, step, 0); });
    for_each_step(tile, [&](int step) {
#pragma unroll
      for (int token = thread % 32; token < TOKENS; token += 32)
        if (needs_scales(tile, step) && first + token < problem.x_scales_stride) fetch_scale(token, first + token, step);
      if (thread == 32 * SCALE_WARP) shared.full[at.stage].arrive(ARRIVALS - WEIGHT_WARPS - 1 - 32);
      arrive_after_copies();
    });
  }

  // Rows land swizzled as TMA would leave them. A gap's pointer is negative, and it gets zeros.
  template <int COUNT> void gather(const Tile& tile, const int (&sources)[PASSES]) {
    constexpr int CHUNK = BOX / 8;
    const int token = thread / 8, chunk = thread % 8;
    // A copy reads its address registers late, so sharing them would stall every pass.
    const Activation::Bits* rows[COUNT];
    int scaled[ceil_div(COUNT, 8)];  // the sources whose scales are this thread's to fetch
#pragma unroll
    for (int pass = 0; pass < COUNT; pass++) {
      rows[pass] = problem.x + sources[pass] * problem.x_stride + tile.first_step * STEP + chunk * CHUNK;
      if (sources[pass] < 0) rows[pass] = reinterpret_cast<const Activation::Bits*>(1ull << 63);
      scaled[pass / 8] = chunk == pass % 8 ? sources[pass] : pass % 8 ? scaled[pass / 8] : -1;
    }

    auto fill = [&](int step, auto copy) {
      auto* to = &shared.ring.x[at.stage][0][token][(chunk ^ token % 8) * CHUNK];
      for_each_index<COUNT * STEP / BOX>([&](auto i) { copy(to, Index<i % COUNT>{}, Index<i / COUNT>{}); });
#pragma unroll
      for (int i = 0; i < ceil_div(COUNT, 8); i++)
        if (needs_scales(tile, step) && scaled[i] >= 0) fetch_scale(16 * (8 * i + chunk) + token, scaled[i], step);
      arrive_after_copies();
      if (warp < WEIGHT_WARPS) fetch_expert(tile, step);
    };
    Tile whole = tile, ragged = tile;
    whole.end_step = ragged.first_step = max(min(tile.end_step, problem.weights.k / STEP), tile.first_step);
    for_each_step(whole, [&](int step) {
      fill(step, [&](auto* to, auto pass, auto box) {
        copy_async_at<(box * TOKENS + 16 * pass) * 128, box * 128>(shared_address(to), rows[pass]);
      });
#pragma unroll
      for (auto& row : rows) row += STEP;
    });
    for_each_step(ragged, [&](int step) {
      fill(step, [&](auto* to, int pass, int box) {
        const int valid = max(min(problem.weights.k - step * STEP - box * BOX - chunk * CHUNK, CHUNK), 0) * ITEM;
        if (i64(rows[pass]) >= 0) copy_async(to + (box * TOKENS + 16 * pass) * BOX, rows[pass] + box * BOX, valid);
      });
    });
  }
};
