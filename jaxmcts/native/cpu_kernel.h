// Truncation on the CPU. One algorithm is compiled for each instruction set, and picked at run
// time.

#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "problem.h"

#ifdef __x86_64__
#include <immintrin.h>
#define JAXMCTS_AVX2 gnu::target("avx2,bmi,popcnt")
#define JAXMCTS_AVX512 gnu::target("avx512f,avx512bw,avx512vl,avx512vbmi2,bmi,popcnt")
#endif

namespace jaxmcts::cpu {

// The mask is read in words of this many actions.
constexpr int kWord = 64;

// An instruction set gives two functions. `Pack` turns a word's bytes into bits. `List` writes
// `base` plus the position of each set bit, and may scribble on the rest of `ids[0..kWord)`.
struct Portable {
  static uint64_t Pack(const uint8_t* bytes) {
    uint64_t bits = 0;
    for (int i = 0; i < kWord; i += 8) {
      uint64_t eight;
      std::memcpy(&eight, bytes + i, 8);
      if (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__) eight = __builtin_bswap64(eight);
      bits |= (eight * 0x0102040810204080 >> 56) << i;  // Gathers each byte's low bit at the top.
    }
    return bits;
  }

  // Writes two at a time, needed or not, so that a sparse mask costs no mispredicted branch.
  static void List(uint64_t bits, int32_t base, int32_t* ids) {
    do {
      for (int i = 0; i < 2; ++i, bits &= bits - 1) {
        *ids++ = base + __builtin_ctzll(bits | uint64_t{1} << 63);
      }
    } while (bits);
  }
};

#ifdef __x86_64__
struct Avx2 : Portable {
  [[JAXMCTS_AVX2]] static uint64_t Pack(const uint8_t* bytes) {
    const auto* halves = reinterpret_cast<const __m256i*>(bytes);
    const uint32_t low = _mm256_movemask_epi8(_mm256_slli_epi16(_mm256_loadu_si256(halves), 7));
    const uint32_t high =
        _mm256_movemask_epi8(_mm256_slli_epi16(_mm256_loadu_si256(halves + 1), 7));
    return low | uint64_t{high} << 32;
  }
};

struct Avx512 {
  [[JAXMCTS_AVX512]] static uint64_t Pack(const uint8_t* bytes) {
    const __m512i word = _mm512_loadu_si512(bytes);
    return _mm512_test_epi8_mask(word, word);
  }

  [[JAXMCTS_AVX512]] static void List(uint64_t bits, int32_t base, int32_t* ids) {
    const __m512i iota = _mm512_set_epi64(
        0x3f3e3d3c3b3a3938, 0x3736353433323130, 0x2f2e2d2c2b2a2928, 0x2726252423222120,
        0x1f1e1d1c1b1a1918, 0x1716151413121110, 0x0f0e0d0c0b0a0908, 0x0706050403020100);
    __m512i positions = _mm512_mask_compress_epi8(iota, bits, iota);
    for (int left = __builtin_popcountll(bits);; ids += 8) {
      const __m256i eight = _mm256_cvtepu8_epi32(_mm512_castsi512_si128(positions));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(ids),
                          _mm256_add_epi32(eight, _mm256_set1_epi32(base)));
      if (__builtin_expect((left -= 8) <= 0, 1)) break;
      positions = _mm512_alignr_epi64(positions, positions, 1);
    }
  }
};
#endif

// Counts a row's legal actions and lists at least the first `limit`. `ids` holds `width + kWord`.
template <typename Isa>
inline int32_t ListLegal(const uint8_t* mask, int64_t width, int64_t limit, int32_t* ids) {
  int64_t count = 0, base = 0;
  for (; base + kWord <= width && count < limit; base += kWord) {
    const uint64_t bits = Isa::Pack(mask + base);
    Isa::List(bits, base, ids + count);
    count += __builtin_popcountll(bits);
  }
  for (; base + kWord <= width; base += kWord)
    count += __builtin_popcountll(Isa::Pack(mask + base));
  if (base == width) return count;

  uint64_t bits = 0;
  if (width >= kWord) {
    bits = Isa::Pack(mask + width - kWord) >> (base + kWord - width);
  } else {
    for (int i = 0; i < width; ++i) bits |= uint64_t{mask[i]} << i;
  }
  Isa::List(bits, base, ids + count);
  return count + __builtin_popcountll(bits);
}

// Moves the `wanted` best of `total` ids to the front of `ids`, in their order.
template <typename F>
inline void ChooseByLogit(const typename F::Rank* logits, int32_t keep, int32_t total,
                          int32_t wanted, int32_t* ids, typename F::Rank* ranks) {
  using Rank = typename F::Rank;
  for (int32_t i = 0; i < total; ++i) ranks[i] = logits[ids[i]];
  for (int32_t i = 0; i < total; ++i)
    ranks[i] = F::RankOf(ranks[i]) | (ids[i] == keep ? F::kKept : 0);
  Cut<Rank> cut = FindCut<F>(wanted, [&](Rank from) {
    int32_t count = 0;
    for (int32_t i = 0; i < total; ++i) count += ranks[i] >= from;
    return count;
  });
  for (int32_t i = 0, chosen = 0; chosen < wanted; ++i) {
    ids[chosen] = ids[i];
    chosen += ranks[i] == cut.threshold ? cut.ties-- > 0 : ranks[i] > cut.threshold;
  }
}

template <typename Isa, typename F>
inline void TruncateRows(const Problem p) {
  using Rank = typename F::Rank;
  const bool by_logit = p.logit_type != LogitType::kNone;
  const int32_t wanted = p.max_actions;
  const std::unique_ptr<int32_t[]> ids(new int32_t[int64_t{p.width} + kWord]);
  const std::unique_ptr<Rank[]> ranks(by_logit ? new Rank[p.width] : nullptr);

  for (int64_t row = 0; row < p.rows; ++row) {
    const uint8_t* mask = p.mask + row * p.width;
    const int32_t total = ListLegal<Isa>(mask, p.width, by_logit ? p.width : wanted, ids.get());
    if (total > wanted && by_logit) {
      const Rank* logits = static_cast<const Rank*>(p.logits) + row * p.width;
      ChooseByLogit<F>(logits, p.keep[row], total, wanted, ids.get(), ranks.get());
    } else if (total > wanted) {
      ids[wanted - 1] = LastOfPrefix(mask, p.width, p.keep[row], ids[wanted - 1]);
    }
    const int32_t kept = std::min(total, wanted);
    int32_t* action_id = p.action_id + row * wanted;
    uint8_t* action_mask = p.action_mask + row * wanted;
    std::memcpy(action_id, ids.get(), kept * sizeof(int32_t));
    std::memset(action_id + kept, 0xff, (wanted - kept) * sizeof(int32_t));
    std::memset(action_mask, 1, kept);
    std::memset(action_mask + kept, 0, wanted - kept);
    p.total[row] = total;
    p.truncated[row] = total > wanted;
  }
}

template <typename Isa>
inline void Truncate(const Problem& p) {
  switch (p.logit_type) {
    case LogitType::kF16: return TruncateRows<Isa, F16>(p);
    case LogitType::kBF16: return TruncateRows<Isa, BF16>(p);
    case LogitType::kF64: return TruncateRows<Isa, F64>(p);
    default: return TruncateRows<Isa, F32>(p);
  }
}

// `flatten` inlines the whole algorithm, so that its plain loops are vectorised for the target too.
[[gnu::flatten]] inline void TruncatePortable(const Problem& p) { Truncate<Portable>(p); }
#ifdef __x86_64__
[[gnu::flatten, JAXMCTS_AVX2]] inline void TruncateAvx2(const Problem& p) { Truncate<Avx2>(p); }
[[gnu::flatten, JAXMCTS_AVX512]] inline void TruncateAvx512(const Problem& p) {
  Truncate<Avx512>(p);
}
#endif

using Kernel = void (*)(const Problem&);

// The kernels that this processor can run, the fastest last.
inline std::vector<Kernel> SupportedKernels() {
  std::vector<Kernel> kernels = {TruncatePortable};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi")) return kernels;
  kernels.push_back(TruncateAvx2);
  if (__builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vl")) {
    kernels.push_back(TruncateAvx512);
  }
#endif
  return kernels;
}

}  // namespace jaxmcts::cpu
