// Truncation on NVIDIA GPUs: one block of threads a row.

#include <cuda_runtime.h>

#include "block_kernel.h"

namespace jaxmcts {
namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;

struct CudaBlock {
  int32_t* warp_totals;  // Shared, one for each warp.

  __device__ int thread() const { return threadIdx.x; }
  __device__ int size() const { return kThreads; }

  __device__ Sums Sum(int32_t value) const {
    const int lane = thread() % kWarp, warp = thread() / kWarp;
    int32_t inclusive = value;
    for (int step = 1; step < kWarp; step *= 2) {
      const int32_t lower = __shfl_up_sync(0xffffffff, inclusive, step);
      if (lane >= step) inclusive += lower;
    }
    if (lane == kWarp - 1) warp_totals[warp] = inclusive;
    __syncthreads();
    Sums sums = {inclusive - value, 0};
    for (int other = 0; other < kThreads / kWarp; ++other) {
      if (other < warp) sums.before += warp_totals[other];
      sums.total += warp_totals[other];
    }
    __syncthreads();  // The next call overwrites the totals.
    return sums;
  }
};

__global__ void __launch_bounds__(kThreads) TruncateKernel(const Problem p) {
  __shared__ int32_t warp_totals[kThreads / kWarp];
  CudaBlock block = {warp_totals};
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) TruncateInBlock(p, row, block);
}

}  // namespace

// Queues the kernel on `stream`. Returns the error's text, or null.
const char* LaunchTruncation(const Problem& p, cudaStream_t stream) {
  if (p.rows == 0) return nullptr;
  const unsigned blocks = p.rows < kMaxBlocks ? p.rows : kMaxBlocks;
  TruncateKernel<<<blocks, kThreads, 0, stream>>>(p);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace jaxmcts
