// Building a pattern, and the entry point of the engines that do it.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/index/grouping.h"

namespace gradops {

// Returns a Pattern's six arrays. On the CPU, malformed indices raise a c10::ValueError.
std::vector<at::Tensor> build_compressed(const at::Tensor& offsets, const at::Tensor& col,
                                         const c10::SymInt& rows, const c10::SymInt& cols);

void run_on(c10::Device device, const GroupingView& view);

}  // namespace gradops
