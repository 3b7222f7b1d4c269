// y = x @ W^T on wgmma for quantized x, on sm_90, with no weight rounded. Codes are widened to x's type in
// registers, and each group's scale is applied to a fresh sum in FP32. This is how 4-bit weights take the FP8
// and INT8 tensor cores, and how other pairs with group scales take the 16-bit ones.
#include "gemm/sm90/pipeline.cuh"
static_assert(TILES == 1 && K_GROUPS == 1 && !SWIZZLED && !WIDE);

constexpr int DEPTH = 32 / sizeof(Activation::Bits);  // The columns of a fragment.
// A run of fragments shares a fresh sum.
constexpr int RUN = SCALED_AFTER ? GROUP : STEP, RUNS = STEP / RUN, RUN_FRAGMENTS = RUN / DEPTH;
constexpr bool TURNS = CONSUMERS > 1;
// These fragments are decoded before a run starts, and the others while they multiply.
constexpr int AHEAD = TURNS && RUN_FRAGMENTS >= 4 ? RUN_FRAGMENTS / 2 : RUN_FRAGMENTS;
using Fresh = Either<SAME<Activation, Int8>, int, float>;

// A thread's weights for one step, and the fragments of one run.
struct Step {
  LaneCodes codes;
  ScalePair scales[STEP / GROUP];
  u16 zeros[STEP / GROUP];
  u32 fragments[RUN_FRAGMENTS][4];

  void load(const Consumer& consumer) {
    codes.load(consumer.codes(0), consumer.lane);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) scales[group] = consumer.scales(0, group), zeros[group] = consumer.zeros(0, group);
  }

  void decode(ExactDecoder& decoder, int run, int first, int end) {
#pragma unroll
    for (int f = first; f < end; f++) {
      if (const int column = run * RUN + f * DEPTH; GROUPED && column % GROUP == 0)
        load_group(decoder, scales[column / GROUP], zeros[column / GROUP]);
#pragma unroll
      for (int i = 0; i < 4; i++) fragments[f][i] = decoder(codes, 4 * (run * RUN_FRAGMENTS + f) + i);
      pin(fragments[f]);
    }
  }
};

// One warpgroup multiplies while the others add their fresh sums and decode. Left alone, they would
// share the tensor cores, finish together, and leave them idle.
struct Turns {
  const int mine;

  explicit Turns(const Consumer& consumer) : mine(consumer.first_tile / SLAB_TILES) {}
  void take() const {
    if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(OF_FIRST_WARPGROUP + mine) : "memory");
  }
  void pass() const {
    if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(OF_FIRST_WARPGROUP + (mine + 1) % CONSUMERS) : "memory");
  }
};

template <int WIDTH> void multiply(Consumer& consumer, const Tile& tile) {
  const Outputs outputs[] = {{tile.batch, consumer.row(tile, 0)}};
  ExactDecoder decoder;
  load_row(decoder, tile.batch.row_zeros(consumer.row(tile, 0)));
  float sums[1][WIDTH / 2] = {};
  Fresh fresh[WIDTH / 2] = {};
  FirstHalf<WIDTH / 2> first_half;

  Step step = {};
  consumer.acquire_first(tile);
  if (tile.first_step < tile.end_step) step.load(consumer);
  step.decode(decoder, 0, 0, AHEAD);
  const Turns turns(consumer);
  int left = tile.end_step - tile.first_step;
  auto add_steps = [&](int kept_back) {
#pragma unroll 1
    for (; left > kept_back; left--) {
      const int stage = consumer.at.stage;
      const Swizzled x(consumer.shared.ring.x[stage]);
      const auto* x_scales = consumer.x_scales(stage);
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        pin(fresh);
        turns.take();
#pragma unroll
        for (int f = 0; f < RUN_FRAGMENTS; f++) {
          if (f == AHEAD) wgmma_commit(), wgmma_wait<1>(), step.decode(decoder, run, AHEAD, RUN_FRAGMENTS);
          if (f % AHEAD == 0) wgmma_begin();
          wgmma(fresh, step.fragments[f], x.from(x_offset(run * RUN + f * DEPTH)), f > 0);
        }
        wgmma_commit();
        turns.pass();
        const float rows[] = {SCALED_AFTER ? step.scales[run][0] : 1, SCALED_AFTER ? step.scales[run][1] : 1};
        if (run == RUNS - 1) {
          consumer.acquire_next_if(left > 1);
          consumer.at.advance();
          if (left > 1) step.load(consumer);
        }
        wgmma_wait<0>();
        pin(fresh);
        if (!X_BLOCK_COLUMNS && run == RUNS - 1) consumer.release(stage, !SCALES_LAST || left > 1);
        step.decode(decoder, (run + 1) % RUNS, 0, AHEAD);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++)
          sums[0][i] += float(fresh[i]) * (rows[i % 4 / 2] * (X_BLOCK_COLUMNS ? x_scales[i / 4 * 4][i % 2] : 1));
      }
      if (X_BLOCK_COLUMNS) consumer.release(stage);
    }
  };
  if (HALVES) add_steps(tile.end_step - first_half.end(tile)), first_half.take(sums);
  add_steps(0);
  if (tile.first_step < tile.end_step) {
    const int stage = (consumer.at.stage ? consumer.at.stage : STAGES) - 1;
    consumer.conclude(stage, sums, first_half);
    if (SCALES_LAST) consumer.release(stage);
  }
  consumer.finish(tile, sums, outputs, ExactDecoder::UNIT * (X_BLOCK_ROWS ? 1 : tile.batch.token_scale(0)));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_wgmma_groups(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  bool started = false;
  run_pipeline(problem, maps, [&](Consumer& consumer, const Tile& tile) {
    if (const Turns turns(consumer); !started && turns.mine == CONSUMERS - 1) turns.pass();
    started = true;
    consumer.at_its_width(tile.batch, [&](auto width) { multiply<width>(consumer, tile); });
  });
}
