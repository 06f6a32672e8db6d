// Truncation of one row by a block of cooperating threads: the body of the CUDA kernel.
//
// It is plain C++, so that the tests can run it on the CPU's threads. `Block` gives `thread()`,
// `size()` and `Sum(value) -> Sums`, a barrier that every thread must reach.

#pragma once

#include "problem.h"

namespace jaxmcts {

struct Sums {
  int32_t before;  // Over the threads with a lower index.
  int32_t total;
};

template <typename F, typename Block>
JAXMCTS_INLINE void TruncateRow(const Problem& p, int64_t row, Block& block) {
  using Rank = typename F::Rank;
  const int32_t wanted = p.max_actions, keep = p.keep[row];
  const uint8_t* mask = p.mask + row * p.width;
  int32_t* action_id = p.action_id + row * wanted;

  // Each thread lists one run of ids, so that the threads' lists follow each other in order.
  const int64_t run = (int64_t{p.width} + block.size() - 1) / block.size();
  const int64_t begin = block.thread() * run;
  const int64_t end = begin + run < p.width ? begin + run : p.width;
  int32_t own = 0;
  for (int64_t id = begin; id < end; ++id) own += mask[id];
  const Sums legal = block.Sum(own);

  if (legal.total <= wanted || p.logit_type == LogitType::kNone) {
    int32_t place = legal.before;
    for (int64_t id = begin; id < end && place < wanted; ++id) {
      if (!mask[id]) continue;
      action_id[place] = place == wanted - 1 ? LastOfPrefix(mask, p.width, keep, id) : id;
      ++place;
    }
  } else {
    const Rank* logits = static_cast<const Rank*>(p.logits) + row * p.width;
    const auto rank = [&](int64_t id) -> Rank {
      return id == keep ? Rank{F::kKept} : F::RankOf(logits[id]);
    };
    const Cut<Rank> cut = FindCut<F>(wanted, [&](Rank from) {
      int32_t count = 0;  // Order does not matter here, so neighbours read neighbouring ids.
      for (int64_t id = block.thread(); id < p.width; id += block.size()) {
        count += mask[id] && rank(id) >= from;
      }
      return block.Sum(count).total;
    });
    int32_t above = 0, level = 0;
    for (int64_t id = begin; id < end; ++id) {
      above += mask[id] && rank(id) > cut.threshold;
      level += mask[id] && rank(id) == cut.threshold;
    }
    int32_t ties = block.Sum(level).before;
    int32_t place = block.Sum(above).before + (ties < cut.ties ? ties : cut.ties);
    for (int64_t id = begin; id < end; ++id) {
      if (!mask[id] || rank(id) < cut.threshold) continue;
      if (rank(id) > cut.threshold || ties++ < cut.ties) action_id[place++] = id;
    }
  }

  for (int64_t place = block.thread(); place < wanted; place += block.size()) {
    p.action_mask[row * wanted + place] = place < legal.total;
    if (place >= legal.total) action_id[place] = -1;
  }
  if (block.thread() == 0) {
    p.total[row] = legal.total;
    p.truncated[row] = legal.total > wanted;
  }
}

template <typename Block>
JAXMCTS_INLINE void TruncateInBlock(const Problem& p, int64_t row, Block& block) {
  switch (p.logit_type) {
    case LogitType::kF16: return TruncateRow<F16>(p, row, block);
    case LogitType::kBF16: return TruncateRow<BF16>(p, row, block);
    case LogitType::kF64: return TruncateRow<F64>(p, row, block);
    default: return TruncateRow<F32>(p, row, block);
  }
}

}  // namespace jaxmcts
