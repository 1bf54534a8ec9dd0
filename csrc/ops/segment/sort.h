// Stable sorts of entries by a key, which turn an index into groups.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/index/entries.h"

namespace gradops {

// The CPU's radix sort has signed counters, so int32 serves below 2³¹ only.
constexpr int64_t kNarrowBound = int64_t{1} << 31;

// Whether an array over all groups, empty or not, costs little beside the entries.
constexpr bool are_few_groups(int64_t groups, int64_t entries) {
  constexpr int64_t kFreeGroups = 1 << 8, kGroupsPerEntry = 4;
  return groups <= kGroupsPerEntry * entries + kFreeGroups;
}

// The keys in ascending order, as [1, entries], and the entry that each came from.
using Sorted = std::tuple<at::Tensor, at::Tensor>;

// `view.wide` and `view.keys` need not be set.
Sorted sort_keys(KeyView view, c10::Device device);
Sorted sort_index(const at::Tensor& index, const std::optional<c10::SymInt>& bound);
at::Tensor offsets_of_sorted(const at::Tensor& index, const c10::SymInt& groups);

// The offsets of the groups in `index`, if it is sorted already and can be read: on the CPU, and
// outside every trace and transform. They end with the last group that has entries or, if
// `all_groups`, with the last group below `bound`.
std::optional<at::Tensor> ptr_if_sorted(const at::Tensor& index, const c10::SymInt& bound,
                                        bool all_groups);

}  // namespace gradops
