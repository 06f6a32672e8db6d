// Checks every kernel against a stable sort. Buffers have their exact size, for AddressSanitizer.

#include <barrier>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

#include "jaxmcts/native/block_kernel.h"
#include "jaxmcts/native/cpu_kernel.h"

using namespace jaxmcts;

// A CUDA block, played by the CPU's threads.
struct ThreadBlock {
  static constexpr int kThreads = 5;
  int index;
  int32_t* values;
  std::barrier<>* barrier;

  int thread() const { return index; }
  int size() const { return kThreads; }

  Sums Sum(int32_t value) const {
    values[index] = value;
    barrier->arrive_and_wait();
    const Sums sums = {std::reduce(values, values + index), std::reduce(values, values + kThreads)};
    barrier->arrive_and_wait();
    return sums;
  }
};

void TruncateOnThreads(const Problem& p) {
  int32_t values[ThreadBlock::kThreads];
  std::barrier<> barrier(ThreadBlock::kThreads);
  std::vector<std::thread> threads;
  for (int index = 0; index < ThreadBlock::kThreads; ++index) {
    threads.emplace_back([&, index] {
      ThreadBlock block = {index, values, &barrier};
      for (int64_t row = 0; row < p.rows; ++row) TruncateInBlock(p, row, block);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// The value of an IEEE number with these field sizes.
double Decode(uint64_t bits, int exponent_bits, int fraction_bits) {
  const uint64_t one = uint64_t{1} << fraction_bits, fraction = bits % one;
  const int top = (1 << exponent_bits) - 1, exponent = bits >> fraction_bits & top;
  const double sign = bits >> (exponent_bits + fraction_bits) & 1 ? -1 : 1;
  if (exponent == top) return fraction ? NAN : sign * INFINITY;
  if (exponent == 0) return exponent_bits == 5 ? sign * std::ldexp(fraction, -24) : 0;
  return sign * std::ldexp(one + fraction, exponent - top / 2 - fraction_bits);
}

struct Layout {
  LogitType type;
  int exponent_bits, fraction_bits;
};

bool Check(cpu::Kernel kernel, Layout layout, int width, std::mt19937_64& random) {
  const int rows = random() % 4, wanted = 1 + random() % (random() % 2 ? 9 : width + 9);
  const int bytes = (1 + layout.exponent_bits + layout.fraction_bits) / 8;
  std::vector<uint8_t> mask(rows * width), logits(rows * width * bytes), flags(rows * wanted, 7),
      truncated(rows, 7);
  std::vector<int32_t> keep(rows), ids(rows * wanted, -7), total(rows, -7);
  std::vector<double> values(rows * width);
  const uint64_t infinity = ((uint64_t{1} << layout.exponent_bits) - 1) << layout.fraction_bits;
  const uint64_t special[] = {0, 1, infinity - 1, infinity, infinity + 1};
  for (int row = 0; row < rows; ++row) {
    const unsigned density = random() % 6, tied = random() % 2;
    keep[row] = static_cast<int>(random() % (width + 2)) - 1;
    for (int i = row * width; i < (row + 1) * width; ++i) {
      mask[i] = random() % 25 < density * density;
      const uint64_t bits =
          tied ? special[random() % 5] | random() % 2 << (8 * bytes - 1) : random();
      std::memcpy(&logits[i * bytes], &bits, bytes);
      if (layout.type == LogitType::kNone) continue;
      values[i] = Decode(bits, layout.exponent_bits, layout.fraction_bits);
    }
  }
  kernel({rows, width, wanted, layout.type, mask.data(),
          layout.type == LogitType::kNone ? nullptr : logits.data(), keep.data(), ids.data(),
          flags.data(), total.data(), truncated.data()});

  for (int row = 0; row < rows; ++row) {
    std::vector<int32_t> order;
    for (int id = 0; id < width; ++id) {
      if (mask[row * width + id]) order.push_back(id);
    }
    const int legal = order.size();
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      const double x = values[row * width + a], y = values[row * width + b];
      return x > y || (std::isnan(y) && !std::isnan(x));
    });
    if (legal > wanted && std::count(order.begin() + wanted, order.end(), keep[row])) {
      order[wanted - 1] = keep[row];
    }
    order.resize(wanted, -1);
    std::sort(order.begin(), order.begin() + std::min(legal, wanted));
    if (total[row] != legal || truncated[row] != (legal > wanted)) return false;
    for (int i = 0; i < wanted; ++i) {
      if (ids[row * wanted + i] != order[i] || flags[row * wanted + i] != (i < legal)) return false;
    }
  }
  return true;
}

int main() {
  const Layout layouts[] = {{LogitType::kNone, 8, 23},
                            {LogitType::kF16, 5, 10},
                            {LogitType::kBF16, 8, 7},
                            {LogitType::kF32, 8, 23},
                            {LogitType::kF64, 11, 52}};
  std::vector<cpu::Kernel> kernels = cpu::SupportedKernels();
  kernels.push_back(TruncateOnThreads);
  std::mt19937_64 random(0);
  for (size_t k = 0; k < kernels.size(); ++k) {
    for (const Layout& layout : layouts) {
      for (int width = 1; width < 5000; width += width < 200 ? 1 : 701) {
        if (Check(kernels[k], layout, width, random)) continue;
        std::printf("kernel %zu, logit type %d, width %d\n", k, static_cast<int>(layout.type),
                    width);
        return 1;
      }
    }
  }
}
