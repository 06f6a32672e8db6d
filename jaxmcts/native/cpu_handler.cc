// The XLA handler for the CPU.

#include "binding.h"
#include "cpu_kernel.h"

using namespace jaxmcts;

JAXMCTS_EXPORT XLA_FFI_Error* jaxmcts_truncate_actions(XLA_FFI_CallFrame* frame) {
  static const cpu::Kernel kernel = cpu::SupportedKernels().back();
  static auto* const handler = WithSignature(ffi::Ffi::Bind())
                                   .To([](auto... buffers) -> ffi::Error {
                                     const auto solve = [](const Problem& p) {
                                       kernel(p);
                                       return ffi::Error::Success();
                                     };
                                     return Handle(solve, buffers...);
                                   })
                                   .release();
  return handler->Call(frame);
}
