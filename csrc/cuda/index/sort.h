// The radix sorts, which are slow to compile, for every file that needs one.
#pragma once

#include "cuda/common/engines.h"

namespace gradops::cuda {

template <class Index>
struct Pairs {
  Index *keys, *values;
};

// Stable, by the lowest `bits` bits of the keys. Index is uint32_t or uint64_t.
template <class Index>
void sort_pairs(Pairs<Index> from, Pairs<Index> to, int64_t count, int bits, Context& context);

bool fits_grid_sort(int64_t count, const Context& context);

// Sorts keys in place, stably, and sets each value to the place that its key came from. False, with
// nothing queued, if this process has too little of the card.
bool try_grid_sort(Pairs<uint32_t> pairs, int64_t count, Context& context);

}  // namespace gradops::cuda
