// The call's signature in XLA's foreign function interface, shared by both handlers.

#pragma once

#include <limits>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

#define JAXMCTS_EXPORT extern "C" [[gnu::visibility("default")]]

namespace jaxmcts {

namespace ffi = xla::ffi;
using Bools = ffi::Buffer<ffi::PRED>;
using Ints = ffi::Buffer<ffi::S32>;

// Appends the operands `(mask, keep[, logits])` and the four results to a binding.
template <typename Binding>
auto WithSignature(Binding binding) {
  return std::move(binding)
      .template Arg<Bools>()
      .template Arg<Ints>()
      .RemainingArgs()
      .template Ret<Ints>()
      .template Ret<Bools>()
      .template Ret<Ints>()
      .template Ret<Bools>();
}

// Checks the buffers against each other, and calls `solve(problem)`. Leading axes are all batch.
template <typename Solve>
ffi::Error Handle(Solve solve, Bools mask, Ints keep, ffi::RemainingArgs rest,
                  ffi::Result<Ints> action_id, ffi::Result<Bools> action_mask,
                  ffi::Result<Ints> total, ffi::Result<Bools> truncated) {
  if (mask.dimensions().size() == 0 || action_id->dimensions().size() == 0) {
    return ffi::Error::InvalidArgument("the mask and the ids need an axis of actions");
  }
  const size_t rows = keep.element_count();
  const int64_t width = mask.dimensions().back(), wanted = action_id->dimensions().back();
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  if (width > kLimit || wanted > kLimit || wanted < 1 || mask.element_count() != rows * width ||
      action_id->element_count() != rows * wanted ||
      action_mask->element_count() != rows * wanted || total->element_count() != rows ||
      truncated->element_count() != rows) {
    return ffi::Error::InvalidArgument("the shapes of the operands and results do not agree");
  }
  Problem p = {};
  p.rows = rows;
  p.width = width;
  p.max_actions = wanted;
  p.mask = static_cast<const uint8_t*>(mask.untyped_data());
  p.keep = keep.typed_data();
  p.action_id = action_id->typed_data();
  p.action_mask = static_cast<uint8_t*>(action_mask->untyped_data());
  p.total = total->typed_data();
  p.truncated = static_cast<uint8_t*>(truncated->untyped_data());
  if (rest.empty()) return solve(p);

  auto logits = rest.get<ffi::AnyBuffer>(0);
  if (!logits.has_value() || logits->element_count() != mask.element_count()) {
    return ffi::Error::InvalidArgument("the logits must have the mask's shape");
  }
  p.logits = logits->untyped_data();
  switch (logits->element_type()) {
    case ffi::F16: p.logit_type = LogitType::kF16; break;
    case ffi::BF16: p.logit_type = LogitType::kBF16; break;
    case ffi::F32: p.logit_type = LogitType::kF32; break;
    case ffi::F64: p.logit_type = LogitType::kF64; break;
    default: return ffi::Error::InvalidArgument("the logits must be floats of 16 to 64 bits");
  }
  return solve(p);
}

}  // namespace jaxmcts
