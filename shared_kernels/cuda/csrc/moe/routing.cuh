// Logits to experts and weights, as mapping.py's Routing says. One warp takes one token.
#pragma once
#include "common/matrix.cuh"

namespace routing {

using Logit = QL_Logit;
constexpr int EXPERTS = QL_EXPERTS, TOP_K = QL_TOP_K, GROUPS = QL_GROUPS, TOP_GROUPS = QL_TOP_GROUPS;
constexpr bool RENORMALIZE = QL_RENORMALIZE, SOFTMAX = QL_SOFTMAX;

// Floats as integers in the same order, with room below them.
constexpr u32 TAKEN = 0, BARRED = 1, UNORDERED = 2, SIGN = 0x80000000;
inline u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return isnan(value) ? UNORDERED : bits & SIGN ? ~bits : bits | SIGN;
}
inline float value_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

// The shuffle tells the compiler that whole warps branch on it. It would otherwise keep a second copy of what they do.
inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
inline int index_of(int i) { return 32 * i + threadIdx.x % 32; }

// Keys spread over a warp: a lane's i-th is that of index_of(i).
template <int COUNT> struct Keys {
  static constexpr int MINE = ceil_div(COUNT, 32);
  u32 of[MINE] = {};

  u32 best() const {
    u32 key = TAKEN;
#pragma unroll
    for (const u32 mine : of) key = max(key, mine);
    return __reduce_max_sync(~0u, key);
  }

  int take_best() {
    const u32 key = best();
    u32 index = COUNT;
#pragma unroll
    for (int i = MINE - 1; i >= 0; i--) index = of[i] == key ? index_of(i) : index;
    index = __reduce_min_sync(~0u, index);
#pragma unroll
    for (int i = 0; i < MINE; i++) of[i] = index_of(i) == index ? TAKEN : of[i];
    return index;
  }
};
constexpr int MINE = Keys<EXPERTS>::MINE;

inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

inline void keep_best_groups(Keys<EXPERTS>& keys, bool biased) {
  constexpr int SIZE = EXPERTS / GROUPS;
  Keys<GROUPS> worth;
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    Keys<EXPERTS> members;
#pragma unroll
    for (int i = 0; i < MINE; i++) members.of[i] = index_of(i) / SIZE == group ? keys.of[i] : TAKEN;
    u32 key = members.best();
    if (biased && SIZE > 1) {
      members.take_best();
      key = key_of(value_of(key) + value_of(members.best()));
    }
    if (index_of(group / 32) == group) worth.of[group / 32] = key;
  }
  const Keys<EXPERTS> all = keys;
#pragma unroll
  for (u32& key : keys.of) key = min(key, BARRED);
#pragma unroll 1
  for (int chosen = 0; chosen < TOP_GROUPS; chosen++) {
    const int group = worth.take_best();
#pragma unroll
    for (int i = 0; i < MINE; i++) keys.of[i] = index_of(i) / SIZE == group ? all.of[i] : keys.of[i];
  }
}

struct Router {
  Matrix<const Logit::Bits> logits;
  const float* bias;
  float* weights;
  int tokens;
  float scale;
};

inline void route_token(const Router& router, i64 token, int* ids) {
  const auto& [logits, bias, weights, tokens, scale] = router;
  float scores[MINE], offsets[MINE], total = 0;
  Keys<EXPERTS> keys;
#pragma unroll
  for (int i = 0; i < MINE; i++) {
    const bool exists = index_of(i) < EXPERTS;
    scores[i] = exists ? Logit::decode(logits(token, index_of(i))) : __uint_as_float(0xFF800000);
    offsets[i] = exists && bias ? bias[index_of(i)] : 0;
    keys.of[i] = key_of(scores[i]);
  }
  const float highest = SOFTMAX ? value_of(keys.best()) : 0;
#pragma unroll
  for (float& score : scores) total += score = SOFTMAX ? expf(score - highest) : 1 / (1 + expf(-score));
  total = warp_sum(total);
#pragma unroll
  for (int i = 0; i < MINE; i++) {
    if (SOFTMAX || isnan(total)) scores[i] /= total;
    keys.of[i] = index_of(i) < EXPERTS ? key_of(scores[i] + offsets[i]) : TAKEN;
  }
  if constexpr (TOP_GROUPS < GROUPS) keep_best_groups(keys, bias);

  // Choices are spread over the warp as keys are.
  int choices[ceil_div(TOP_K, 32)] = {};
#pragma unroll
  for (int j = 0; j < ceil_div(TOP_K, 32); j++)
#pragma unroll 8
    for (int place = 32 * j; place < min(32 * j + 32, TOP_K); place++)
      if (const int expert = keys.take_best(); index_of(j) == place) choices[j] = expert;
  float chosen = 0;
#pragma unroll
  for (int i = 0; i < MINE; i++) chosen += index_of(i) < EXPERTS && keys.of[i] == TAKEN ? scores[i] : 0;
  const float divisor = RENORMALIZE ? warp_sum(chosen) + 1e-20f : 1;
#pragma unroll
  for (int j = 0; j < ceil_div(TOP_K, 32); j++) {
    float score = 0;
#pragma unroll
    for (int i = 0; i < MINE; i++)
      if (const float theirs = __shfl_sync(~0u, scores[i], choices[j] % 32u); choices[j] / 32u == i) score = theirs;
    if (index_of(j) >= TOP_K) continue;
    ids[token * TOP_K + index_of(j)] = choices[j];
    weights[token * TOP_K + index_of(j)] = score / divisor * scale;
  }
}

}  // namespace routing
