// The truncation problem and the order of its choices, shared by the CPU and CUDA kernels.

#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXMCTS_INLINE __device__ __forceinline__
#else
#define JAXMCTS_INLINE inline
#endif

namespace jaxmcts {

enum class LogitType { kNone, kF16, kBF16, kF32, kF64 };

// Row-major buffers. Bools are bytes.
struct Problem {
  int64_t rows;
  int32_t width;
  int32_t max_actions;
  LogitType logit_type;
  const uint8_t* mask;   // [rows, width]
  const void* logits;    // [rows, width], unless `logit_type` is kNone.
  const int32_t* keep;   // [rows]. An id out of range keeps nothing.
  int32_t* action_id;    // [rows, max_actions]
  uint8_t* action_mask;  // [rows, max_actions]
  int32_t* total;        // [rows]
  uint8_t* truncated;    // [rows]
};

// Turns the bits of a logit into an unsigned rank of the same size. Higher ranks are chosen first.
template <typename Unsigned, Unsigned kInfinity, Unsigned kSmallestNonzero>
struct Format {
  using Rank = Unsigned;
  static constexpr Rank kSign = Rank{1} << (8 * sizeof(Rank) - 1);
  static constexpr Rank kKept = static_cast<Rank>(~Rank{0});

  // NaN ranks below -inf, both zeros rank alike, and nothing reaches kKept.
  static JAXMCTS_INLINE Rank RankOf(Rank bits) {
    const Rank magnitude = bits & (kSign - 1);
    const Rank distance = magnitude < kSmallestNonzero ? 0 : magnitude;
    const Rank rank = bits & kSign ? kSign - distance : kSign + distance;
    return magnitude > kInfinity ? 0 : rank;
  }
};

// Subnormal numbers count as zero, as in XLA's arithmetic. Those of float16 are normal once
// widened.
using F16 = Format<uint16_t, 0x7c00, 1>;
using BF16 = Format<uint16_t, 0x7f80, 0x0080>;
using F32 = Format<uint32_t, 0x7f800000, 0x00800000>;
using F64 = Format<uint64_t, 0x7ff0000000000000, 0x0010000000000000>;

// The choice is every rank above `threshold`, and the `ties` lowest ids that equal it.
template <typename Rank>
struct Cut {
  Rank threshold;
  int32_t ties;
};

// Finds the cut that leaves `wanted` of more than `wanted` actions, by bisection on the rank's
// bits. `count_from(rank)` is the number of actions with that rank or a higher one.
template <typename F, typename Count>
JAXMCTS_INLINE Cut<typename F::Rank> FindCut(int32_t wanted, Count count_from) {
  using Rank = typename F::Rank;
  Rank threshold = 0;
  int32_t above = 0;
  for (Rank bit = F::kSign; bit != 0; bit >>= 1) {
    const Rank candidate = threshold | bit;
    const int32_t count = count_from(candidate);
    if (count == wanted) return {candidate, wanted};
    if (count > wanted) {
      threshold = candidate;
    } else {
      above = count;  // The last candidate to fail is the final threshold plus one.
    }
  }
  return {threshold, wanted - above};
}

// The id for the last place of a row cut by prefix, which holds `last` unless `keep` displaces it.
JAXMCTS_INLINE int32_t LastOfPrefix(const uint8_t* mask, int32_t width, int32_t keep,
                                    int32_t last) {
  return keep > last && keep < width && mask[keep] ? keep : last;
}

}  // namespace jaxmcts
