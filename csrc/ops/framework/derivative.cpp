// One boxed Autograd kernel and one graph node serve every operator. They do what PyTorch's
// generated code does; unlike torch::autograd::Function, that also works under torch.func.
#include "ops/framework/derivative.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <mutex>

#include "ops/framework/running_pass.h"

namespace gradops {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

bool has(uint32_t set, size_t position) { return (set >> position & 1) != 0; }

// Where a tensor goes in a Call.
struct Place {
  size_t position;
  bool is_output, in_list = false;

  void fill(Call& call, Tensor tensor) const {
    if (is_output) {
      call.outputs[position] = std::move(tensor);
    } else if (in_list) {
      Tensors list = call[position].toTensorVector();
      list.push_back(std::move(tensor));
      call.arguments[position] = list;
    } else {
      call.arguments[position] = std::move(tensor);
    }
  }
};

Tensors differentiate(const Derivative& derivative, const Call& call, const Tensors& grads) {
  const WithoutAutocast exact_dtypes;
  const bool any =
      std::any_of(grads.begin(), grads.end(), [](const Tensor& grad) { return grad.defined(); });
  return any && call.needed != 0 ? derivative.vjp(call, grads) : Tensors(derivative.inputs);
}

// Versions only rise, so their sum changes whenever one does.
int64_t version_of_lists(Values arguments) {
  int64_t sum = 0;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& element : argument.toListRef())
      sum += element.toTensor().is_inference() ? 0 : element.toTensor()._version();
  }
  return sum;
}

Tensor shape_of(const Tensor& tensor) {
  c10::SymDimVector shape{c10::SymInt(0)};
  shape.append(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  return at::empty_symint(shape, tensor.options());
}

class DerivativeNode final : public autograd::Node {
 public:
  DerivativeNode(const Derivative& derivative, Values arguments, autograd::edge_list&& edges)
      : Node(std::move(edges)),
        derivative_(derivative),
        lists_version_(version_of_lists(arguments)) {
    constants_.first_dtype = arguments[0].toTensor().scalar_type();
    for (const c10::IValue& argument : arguments)
      constants_.arguments.push_back(argument.isTensor() ? c10::IValue() : argument);
    save_arguments(arguments);
  }

  void save_outputs(Values outputs) {
    constants_.outputs.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!has(derivative_.saved_outputs, i)) continue;
      saved_.push_back(
          {{i, true},
           autograd::SavedVariable(outputs[i].toTensor(), !has(derivative_.constant_outputs, i))});
    }
  }

  std::string name() const override { return derivative_.name; }

  const Derivative& derivative() const { return derivative_; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Saved& saved : saved_) saved.variable.reset_data();
    // A node that saved no tensor may run a second time, so it must keep its constants.
    if (saved_.empty()) return;
    for (c10::IValue& constant : constants_.arguments) {
      if (constant.isTensor() || constant.isTensorList()) constant = c10::IValue();
    }
    lists_version_ = 0;
  }

 private:
  struct Saved {
    Place place;
    autograd::SavedVariable variable;
  };

  void save_arguments(Values arguments) {
    uint32_t wanted = 0;
    for (int i = 0; i < derivative_.inputs; ++i) wanted |= uint32_t{should_compute_output(i)} << i;
    const uint32_t unread =
        derivative_.unread == nullptr ? 0 : derivative_.unread(arguments, wanted);
    Tensor given, kept;
    for (size_t step = 0; step < arguments.size(); ++step) {
      const size_t i = derivative_.saves_last_first ? arguments.size() - 1 - step : step;
      if (!arguments[i].isTensor() || !has(derivative_.saved_arguments, i)) continue;
      const Tensor& tensor = arguments[i].toTensor();
      if (has(unread, i) && tensor.defined()) {
        constants_.unread |= positions(i);
        constants_.arguments[i] =
            tensor.layout() == at::kStrided ? shape_of(tensor) : derivative_.save_pattern(tensor);
        continue;
      }
      if (!tensor.is_same(given)) kept = to_save(given = tensor, i);
      saved_.push_back({{i, false}, autograd::SavedVariable(kept, false)});
    }
  }

  Tensor to_save(const Tensor& argument, size_t position) const {
    if (has(derivative_.copied_arguments, position))
      return argument.clone(at::MemoryFormat::Contiguous);
    const bool is_replaced =
        derivative_.save_sparse != nullptr && argument.layout() != at::kStrided;
    return is_replaced ? derivative_.save_sparse(argument) : argument;
  }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    check_lists();
    Call call = constants_;
    call.needed = needed();
    for (const Saved& saved : saved_) saved.place.fill(call, unpack(saved));
    Tensors results = differentiate(derivative_, call, grads);
    if (call.needs(0) && derivative_.send_sparse != nullptr && is_sparse(next_edge(0)))
      results[0] = derivative_.send_sparse(results[0]);
    return results;
  }

  // Compiled autograd keys its cache of graphs on everything that is collected here except tensors.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    check_lists();
    args.collect(name());
    args.collect(constants_.first_dtype);
    args.collect(needed());
    args.collect(constants_.unread);
    for (const c10::IValue& constant : constants_.arguments) args.collect(constant, true);
    for (const Saved& saved : saved_) args.collect(saved.variable, saved.place.is_output);
  }

  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& proxies) override {
    Call call = constants_;
    call.needed = needed();
    Tensors tensors;
    std::vector<Place> places;
    for (Saved& saved : saved_) {
      proxies.before(saved.variable);
      tensors.push_back(unpack(saved));
      places.push_back(saved.place);
      proxies.after(saved.variable);
    }
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const bool is_list = call[i].isTensorList();
      if (!is_list && !call[i].isTensor()) continue;
      for (Tensor& element : is_list ? call[i].toTensorVector() : Tensors{call.tensor(i)}) {
        proxies.before(element);
        tensors.push_back(element);
        places.push_back({i, false, is_list});
        proxies.after(element);
      }
      call.arguments[i] = Tensors();
    }
    const auto backward = [&derivative = derivative_, call, places](
                              const Tensors& given, const autograd::ivalue_list& packed) {
      Call filled = call;
      const auto unpacked = compiled::PackedArgs(packed).unpack<Tensors>();
      for (size_t i = 0; i < places.size(); ++i) places[i].fill(filled, unpacked[i]);
      return differentiate(derivative, filled, given);
    };
    compiled::PackedArgs packed;
    packed.pack(tensors);
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(proxies.get_py_compiler(), name(), backward,
                                {compiled::IValuePacker<Tensors>::packed_type()}, true, true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    return compiler->call_function(
        proxies.get_py_compiler(), "apply_functional", function, grads, packed.vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
  }

  void check_lists() const {
    TORCH_CHECK(version_of_lists(constants_.arguments) == lists_version_, name(),
                ": a tensor of the pattern was modified by an inplace operation after the forward "
                "pass");
  }

  Tensor unpack(const Saved& saved) {
    return saved.place.is_output ? saved.variable.unpack(getptr()) : saved.variable.unpack();
  }

  uint32_t needed() const {
    uint32_t inputs = 0;
    for (int i = 0; i < derivative_.inputs; ++i)
      inputs |= uint32_t{task_should_compute_output(i)} << i;
    return inputs;
  }

  const Derivative& derivative_;
  int64_t lists_version_;
  Call constants_;
  c10::SmallVector<Saved, 3> saved_;
};

// Nodes are held by std::shared_ptr in some versions of PyTorch and by c10::intrusive_ptr in
// others.
template <class Pointer = decltype(autograd::Edge::function), class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return Pointer(new DerivativeNode(std::forward<Arguments>(arguments)...),
                   [](typename Pointer::element_type* node) { deleteNode(node); });
  } else {
    return Pointer(c10::make_intrusive<DerivativeNode>(std::forward<Arguments>(arguments)...));
  }
}

void set_tangents(const Derivative& derivative, Call call, Values outputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      derivative.jvp != nullptr, "torch_gradops: ", derivative.name,
      " has no forward-mode derivative; use the segment functions on strided values");
  const WithoutAutocast exact_dtypes;
  Tensors tangents;
  for (int i = 0; i < derivative.inputs; ++i) {
    const Tensor input = tensor_in(call[i]);
    const bool is_dual = autograd::isFwGradDefined(input);
    tangents.push_back(is_dual           ? input._fw_grad(0)
                       : input.defined() ? at::zeros_like(input)
                                         : input);
    if (is_dual) call.arguments[i] = input._fw_primal(0);
  }
  for (const c10::IValue& output : outputs) call.outputs.push_back(tensor_in(output));
  const Tensors results = derivative.jvp(call, tangents);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = call.outputs[i];
    if (output.defined() && !has(derivative.constant_outputs, i))
      output._set_fw_grad(results[i].to(output.scalar_type()), 0, false);
  }
}

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(const Derivative& derivative) : derivative_(derivative) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const Values arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (derivative_.shortcut != nullptr) {
      if (const Tensors answer = derivative_.shortcut(arguments); !answer.empty()) {
        torch::jit::drop(*stack, arguments.size());
        stack->insert(stack->end(), answer.begin(), answer.end());
        return;
      }
    }
    bool records = false, is_dual = false;
    for (int i = 0; i < derivative_.inputs; ++i) {
      const Tensor& input = tensor_in(arguments[i]);
      records |= autograd::compute_requires_grad(input);
      is_dual |= input.defined() && input._fw_grad(0).defined();
    }
    decltype(autograd::Edge::function) node;
    if (records) {
      autograd::edge_list edges;
      edges.reserve(derivative_.inputs);
      for (int i = 0; i < derivative_.inputs; ++i) {
        const Tensor& input = tensor_in(arguments[i]);
        edges.push_back(input.defined() ? autograd::impl::gradient_edge(input) : autograd::Edge());
      }
      node = make_node(derivative_, arguments, std::move(edges));
    }
    Call dual_call;
    if (is_dual) dual_call.arguments.assign(arguments.begin(), arguments.end());
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    const Values outputs = torch::jit::last(*stack, op.schema().returns().size());
    for (size_t i = 0; records && i < outputs.size(); ++i) {
      if (!has(derivative_.constant_outputs, i)) autograd::set_history(tensor_in(outputs[i]), node);
    }
    if (is_dual) set_tangents(derivative_, std::move(dual_call), outputs);
    // Last, so that the saved outputs keep their tangents.
    if (records) static_cast<DerivativeNode&>(*node).save_outputs(outputs);
  }

 private:
  const Derivative& derivative_;
};

}  // namespace

Tensor Call::tensor_or_zeros(size_t i) const {
  const Tensor& kept = tensor(i);
  if (!has(unread, i) || kept.layout() != at::kStrided) return kept;
  return at::zeros({}, kept.options()).expand_symint(kept.sym_sizes().slice(1));
}

torch::CppFunction autograd_kernel(const Derivative& derivative) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(derivative));
}

bool is_tracked(const c10::IValue& value) {
  const Tensor& tensor = tensor_in(value);
  return autograd::compute_requires_grad(tensor) || autograd::isFwGradDefined(tensor);
}

const Derivative* derivative_of(const autograd::Node* node) {
  const auto* ours = dynamic_cast<const DerivativeNode*>(node);
  return ours == nullptr ? nullptr : &ours->derivative();
}

}  // namespace gradops
