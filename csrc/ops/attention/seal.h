// What is derived from a pattern's arrays is kept only while nobody can write to them.
//
// A version counter misses writes through `.data`, by a collective or by a replayed CUDA graph, and
// comparing contents would wait for the device. So a Pattern seals the arrays that it made, and
// breaks the seal for good when it hands them out. Other arrays are planned and checked in each
// call.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>

namespace gradops {

// Does nothing on the CPU, which keeps nothing, or while a CUDA graph is being captured.
void seal(const at::Tensor& offsets);

// A cache slot for one object, such as a plan, that is derived from a side of a pattern on the
// current CUDA device. Only one thread at a time holds a SealedSlot.
class SealedSlot {
 public:
  enum Kind : uint8_t { kLinePlan, kStripPlan, kCusparseMatrix, kKinds };

  // `partners` is undefined if the derived object depends on the offsets alone.
  SealedSlot(Kind kind, const at::Tensor& offsets, const at::Tensor& partners);

  template <class Derived>
  Derived* find() const {
    return kept_ == nullptr ? nullptr : static_cast<Derived*>(kept_->get());
  }

  bool may_keep() const { return may_keep_; }
  void keep(std::shared_ptr<void> derived) { *kept_ = std::move(derived); }

 private:
  std::unique_lock<std::mutex> lock_;
  std::shared_ptr<void>* kept_ = nullptr;
  bool may_keep_ = false;
};

}  // namespace gradops
