// Questions about the backward pass that is running, and hooks on its nodes.
#pragma once

#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>

#include "ops/framework/derivative.h"

namespace gradops {

// A hook of ours that shows the gradient to no user code, so `gradient_is_seen` ignores it.
struct DiscreetHook : torch::autograd::FunctionPreHook {};

bool is_sparse(const torch::autograd::Edge& edge);

// Below, "the gradient" is the one that the running node of a backward pass returns for its first
// input, which is sparse.
bool in_backward_pass();
struct Senders {
  int all = 0;      // nodes of this pass that may still give the engine a gradient for that input
  int waiting = 0;  // those among them that have yet to call their `send_sparse`
  Tensor withheld;  // the sum that earlier senders held back, for the last one to send
};
Senders& senders_of_gradient();
at::TensorOptions options_of_gradient();
bool checks_gradients_for_nan();
// Whether a hook, or the caller of autograd.grad, will get the gradient.
bool gradient_is_seen();
// Whether the gradient goes only to a node whose derivative `borrows_indices`.
bool gradient_is_only_borrowed();
// The backward pass of torch.sparse_coo_tensor detaches its result, which would drop terms from
// higher derivatives. This mends each such node that the gradient will reach.
void keep_graph_through_coo_constructors();
// If the input is a leaf, its `.grad` will be replaced by what `accumulated` returns.
void accumulate_in_leaf_with(Tensor (*accumulated)(const Tensor& leaf, const Tensor& fresh));

}  // namespace gradops
