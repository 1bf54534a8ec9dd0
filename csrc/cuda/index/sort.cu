// Brings equal keys together. Large inputs take CUB's radix sort, on only the bits in use.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/common/device.cuh"
#include "cuda/index/sort.h"

namespace gradops::cuda {
namespace {

constexpr int kKeyThreads = 256, kKeysPerThread = 4;

template <class Index>
struct Counting {
  Index* values;
  int64_t count;
};

template <class Index>
__global__ void count_kernel(const Counting<Index> plan) {
  const int64_t first = int64_t{blockIdx.x} * (kKeyThreads * kKeysPerThread) + threadIdx.x;
  for (int64_t i = first; i < smaller(first + kKeyThreads * kKeysPerThread, plan.count);
       i += kKeyThreads) {
    plan.values[i] = i;
  }
}

template <class Index>
void sort_entries(KeyView view, Index* order, Context& context) {
  const int64_t count = view.entries.count;
  auto* sorted = static_cast<Index*>(view.keys);
  if constexpr (sizeof(Index) == 4) {
    if (fits_grid_sort(count, context)) {
      run(view, context);
      if (try_grid_sort({sorted, order}, count, context)) return;
    }
  }
  auto* keys = static_cast<Index*>(context.scratch(count * sizeof(Index)));
  auto* entries = static_cast<Index*>(context.scratch(count * sizeof(Index)));
  view.keys = keys;
  run(view, context);
  launch(count_kernel<Index>, {ceil_div(count, kKeyThreads * kKeysPerThread), kKeyThreads}, context,
         Counting<Index>{entries, count});
  sort_pairs<Index>({keys, entries}, {sorted, order}, count, view.key_bits(), context);
}

}  // namespace

template <class Index>
void sort_pairs(Pairs<Index> from, Pairs<Index> to, int64_t count, int bits, Context& context) {
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, from.keys, to.keys, from.values,
                                          to.values, static_cast<Index>(count), 0, bits,
                                          context.stream));
  };
  sort(nullptr);
  sort(context.scratch(bytes));
}

template void sort_pairs(Pairs<uint32_t>, Pairs<uint32_t>, int64_t, int, Context&);
template void sort_pairs(Pairs<uint64_t>, Pairs<uint64_t>, int64_t, int, Context&);

void run(const SortView& view, Context& context) {
  if (view.keys.wide) {
    sort_entries(view.keys, static_cast<uint64_t*>(view.order), context);
  } else {
    sort_entries(view.keys, static_cast<uint32_t*>(view.order), context);
  }
}

}  // namespace gradops::cuda
