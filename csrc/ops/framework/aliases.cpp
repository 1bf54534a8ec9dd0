// Tells autograd about tensors that share memory, so that it notices a write to either.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/framework/running_pass.h"

namespace gradops {
namespace {

namespace autograd = torch::autograd;

const void* address_of(const Tensor& tensor) {
  return tensor.has_storage() ? tensor.const_data_ptr() : nullptr;
}

class TakeView final : public autograd::ViewFunc {
 public:
  TakeView(Tensor (*take)(const Tensor&), const void* base, const void* values)
      : take_(take), base_(base), values_(values) {}

  Tensor operator()(const Tensor& base) const override {
    Tensor again = take_(base);
    TORCH_CHECK(base.unsafeGetTensorImpl() != base_ || address_of(again) == values_,
                "torch_gradops: a sparse tensor was given other entries by an inplace operation "
                "after values() was taken of it. Take its values again");
    return again;
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>,
                                          std::optional<Tensors>) const override {
    return std::make_unique<TakeView>(take_, base_, values_);
  }

 private:
  Tensor (*take_)(const Tensor&);
  const void *base_, *values_;
};

// Raises in the backward pass if memory that `result` shares with a leaf was written through
// `result`. Such a write replaces the result's grad_fn; an optimizer's write to the leaf does not.
class WriteCheck final : public DiscreetHook {
 public:
  explicit WriteCheck(const Tensor& result)
      : result_(result.getIntrusivePtr()),
        node_(result.grad_fn().get()),
        counter_(result.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.current_version()) {}

  Tensors operator()(const Tensors& grads) override {
    if (counter_.current_version() == version_) return grads;
    const Tensor result(result_.lock());
    TORCH_CHECK(result.defined() && result.grad_fn().get() == node_,
                "torch_gradops: a sparse tensor shares its values with a leaf that requires grad, "
                "and they were modified by an inplace operation. Clone the tensor first");
    return grads;
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> result_;
  const autograd::Node* node_;
  c10::VariableVersion counter_;
  uint32_t version_;
};

}  // namespace

Tensor as_view_of(const Tensor& base, Tensor alias, Tensor (*take)(const Tensor&)) {
  if (!at::GradMode::is_enabled() || base.is_inference()) return alias;
  const autograd::Edge history = autograd::impl::gradient_edge(alias);
  alias.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  // Autograd can't rewrite the history of a sparse base, so it must refuse before the write.
  const auto rule =
      base.is_leaf() ? autograd::CreationMeta::DEFAULT : autograd::CreationMeta::IN_CUSTOM_FUNCTION;
  autograd::make_variable_differentiable_view(
      alias,
      autograd::ViewInfo(
          base, std::make_unique<TakeView>(take, base.unsafeGetTensorImpl(), address_of(alias)),
          nullptr),
      std::nullopt, false, rule);
  if (history.is_valid()) autograd::impl::set_gradient_edge(alias, history);
  return alias;
}

void forbid_writes_through(const Tensor& result) {
  if (result.grad_fn()) result.grad_fn()->add_pre_hook(std::make_unique<WriteCheck>(result));
}

Tensor versioned_with(Tensor alias, const Tensor& base) {
  if (!alias.is_inference() && !base.is_inference()) {
    alias.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  }
  return alias;
}

}  // namespace gradops
