// The XLA handler for CUDA.

#include <string>

#include "binding.h"

struct CUstream_st;  // What a cudaStream_t points to.

namespace jaxmcts {
const char* LaunchTruncation(const Problem& p, CUstream_st* stream);
}

using namespace jaxmcts;

JAXMCTS_EXPORT XLA_FFI_Error* jaxmcts_truncate_actions(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      WithSignature(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream_st*>>())
          .To(
              [](CUstream_st* stream, auto... buffers) -> ffi::Error {
                const auto solve = [stream](const Problem& p) {
                  const char* error = LaunchTruncation(p, stream);
                  if (error == nullptr) return ffi::Error::Success();
                  return ffi::Error::Internal(
                      std::string("jaxmcts could not launch its CUDA kernel: ") + error +
                      ". Reinstall it with an nvcc that suits this GPU and driver, or with "
                      "`-C cmake.define.JAXMCTS_CUDA=OFF`.");
                };
                return Handle(solve, buffers...);
              },
              {ffi::Traits::kCmdBufferCompatible})  // One launch, so a CUDA graph may record it.
          .release();
  return handler->Call(frame);
}
