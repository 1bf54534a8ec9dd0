#include "ops/framework/running_pass.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_set>

#include "ops/sparse/sparse_values.h"

namespace gradops {
namespace {

namespace autograd = torch::autograd;

autograd::Edge running_edge() { return autograd::get_current_node()->next_edge(0); }

class AccumulatingHook final : public autograd::FunctionPreHook {
 public:
  using Function = Tensor (*)(const Tensor&, const Tensor&);
  AccumulatingHook(Tensor& leaf, Function accumulated) : leaf_(leaf), accumulated_(accumulated) {}

  Tensors operator()(const Tensors& grads) override {
    if (!grads[0].defined()) return grads;
    Tensors total{accumulated_(leaf_, grads[0])};
    leaf_.mutable_grad().reset();
    return total;
  }

 private:
  Tensor& leaf_;  // held by the node that holds this hook
  Function accumulated_;
};

template <class Hook, class Hooks>
bool has_hook(const Hooks& hooks) {
  return std::any_of(hooks.begin(), hooks.end(), [](const auto& hook) {
    return dynamic_cast<const Hook*>(hook.get()) != nullptr;
  });
}

using CooConstructor = autograd::generated::SparseCooTensorWithDimsAndTensorsBackward0;

class ReconnectingHook final : public autograd::FunctionPostHook {
 public:
  // A checkpoint hands a saved tensor out only once, so the node gets it back without the hooks.
  explicit ReconnectingHook(CooConstructor& node) : node_(node) {
    const Tensor result = node.result_.unpack(node.getptr()).detach();
    const bool was_off = at::SavedTensorDefaultHooks::set_tracing(true);
    node.result_ = autograd::SavedVariable(result, false);
    at::SavedTensorDefaultHooks::set_tracing(was_off);
  }

  Tensors operator()(const Tensors& results, const Tensors& grads) override {
    if (!results[0].defined() || !is_tracked(grads[0])) return results;
    return {values_at(grads[0], node_.result_.unpack()).clone()};
  }

 private:
  CooConstructor& node_;  // which holds this hook
};

bool hands_out_its_gradient(autograd::Node& receiver) {
  const auto& plan = *autograd::get_current_graph_task_exec_info();
  const auto step = plan.find(&receiver);
  return (step != plan.end() && step->second.captures_) || !receiver.post_hooks().empty() ||
         receiver.pre_hooks().size() > size_t{has_hook<DiscreetHook>(receiver.pre_hooks())} ||
         !receiver.tensor_pre_hooks().empty() || !receiver.retains_grad_hooks().empty();
}

// Attaching a hook may recompute a checkpoint, which may attach another.
std::recursive_mutex hooks_mutex;

}  // namespace

bool is_sparse(const autograd::Edge& edge) {
  return edge.is_valid() &&
         edge.function->input_metadata(edge.input_nr).options().layout() != at::kStrided;
}

bool in_backward_pass() {
  return autograd::get_current_node() && autograd::get_current_graph_task_id() >= 0;
}

Senders& senders_of_gradient() {
  // The graph is scanned once for each backward pass. A queued callback keeps the counts alive
  // until the pass ends.
  using Pass = std::map<std::pair<const autograd::Node*, uint32_t>, Senders>;
  static std::map<int, std::weak_ptr<Pass>> passes;
  static std::mutex passes_mutex;
  const std::lock_guard<std::mutex> lock(passes_mutex);
  std::weak_ptr<Pass>& known = passes[autograd::get_current_graph_task_id()];
  std::shared_ptr<Pass> pass = known.lock();
  if (!pass) {
    known = pass = std::make_shared<Pass>();
    autograd::Engine::get_default_engine().queue_callback([pass] {});
    for (auto other = passes.begin(); other != passes.end();)
      other = other->second.expired() ? passes.erase(other) : std::next(other);
    for (const autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) {
      const Derivative* const ours = derivative_of(node);
      for (const autograd::Edge& edge : node->next_edges()) {
        if (!is_sparse(edge)) continue;
        Senders& senders = (*pass)[{edge.function.get(), edge.input_nr}];
        ++senders.all;
        senders.waiting +=
            ours != nullptr && ours->send_sparse != nullptr && &edge == &node->next_edge(0);
      }
    }
  }
  const autograd::Edge edge = running_edge();
  return (*pass)[{edge.function.get(), edge.input_nr}];
}

at::TensorOptions options_of_gradient() {
  const autograd::Edge edge = running_edge();
  return edge.function->input_metadata(edge.input_nr).options();
}

bool checks_gradients_for_nan() {
  return autograd::AnomalyMode::is_enabled() && autograd::AnomalyMode::should_check_nan();
}

bool gradient_is_seen() {
  return !in_backward_pass() || !autograd::get_current_node()->post_hooks().empty() ||
         hands_out_its_gradient(*running_edge().function);
}

bool gradient_is_only_borrowed() {
  if (c10::GradMode::is_enabled() || gradient_is_seen()) return false;
  const Derivative* const derivative = derivative_of(running_edge().function.get());
  return derivative != nullptr && derivative->borrows_indices;
}

void keep_graph_through_coo_constructors() {
  std::unordered_set<const autograd::Node*> seen;
  for (autograd::edge_list edges{running_edge()}; !edges.empty();) {
    const autograd::Edge edge = edges.back();
    edges.pop_back();
    autograd::Node* const node = edge.function.get();
    if (!is_sparse(edge) || !seen.insert(node).second || derivative_of(node) != nullptr) continue;
    edges.insert(edges.end(), node->next_edges().begin(), node->next_edges().end());
    auto* const constructor = dynamic_cast<CooConstructor*>(node);
    const std::lock_guard<std::recursive_mutex> lock(hooks_mutex);
    if (constructor != nullptr && !has_hook<ReconnectingHook>(node->post_hooks()))
      node->add_post_hook(std::make_unique<ReconnectingHook>(*constructor));
  }
}

void accumulate_in_leaf_with(AccumulatingHook::Function accumulated) {
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(running_edge().function.get());
  if (node == nullptr) return;
  const std::lock_guard<std::recursive_mutex> lock(hooks_mutex);
  if (has_hook<AccumulatingHook>(node->pre_hooks())) return;
  node->add_pre_hook(std::make_unique<AccumulatingHook>(node->variable, accumulated));
}

}  // namespace gradops
