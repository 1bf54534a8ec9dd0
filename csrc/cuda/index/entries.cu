// Keys of stored entries, and one tensor's values at another's entries.
#include <initializer_list>

#include "cuda/common/elements.cuh"

namespace gradops::cuda {
namespace {

constexpr int kEntryThreads = 256;
constexpr int kPerThread = 8;
constexpr int kPerBlock = kEntryThreads * kPerThread;

struct BlockMemory {
  int64_t lines[2];
  int64_t found[kPerBlock];
};

// A whole warp searches, because every step waits for memory.
__device__ __forceinline__ int64_t line_by_warp(const Entries& entries, int64_t entry) {
  LineRange range{0, entries.batches * entries.lines() - 1};
  while (range.last - range.first > 4) {
    const int64_t step = ceil_div(range.last - range.first, kWarp);
    const int64_t probe = range.first + (threadIdx.x % kWarp + 1) * step - 1;
    const bool before = probe < range.last && entries.line_bound(probe, 1) <= entry;
    range.first += __popc(__ballot_sync(kFullWarp, before)) * step;
    range.last = smaller(range.first + step - 1, range.last);
  }
  return entries.line_of(entry, range);
}

// Searches all lines for the block's first and last entry only; the others lie between those.
__device__ __forceinline__ LineRange lines_of_block(const Entries& entries, int64_t first,
                                                    int count) {
  if (entries.storage != Storage::kCompressed) return {};
  int64_t* lines = shared_memory<BlockMemory>()->lines;
  if (const int end = threadIdx.x / kWarp; end < 2) {
    const int64_t line = line_by_warp(entries, first + end * (count - 1));
    if (threadIdx.x % kWarp == 0) lines[end] = line;
  }
  __syncthreads();
  return {lines[0], lines[1]};
}

// Every line is checked by some thread, whether or not an entry is found in it.
__device__ __forceinline__ void check_lines(const Entries& entries) {
  if (entries.storage != Storage::kCompressed) return;
  for (int64_t line = int64_t{blockIdx.x} * kEntryThreads + threadIdx.x;
       line < entries.batches * entries.lines(); line += int64_t{gridDim.x} * kEntryThreads) {
    GRADOPS_DEVICE_ASSERT(entries.line_is_valid(line),
                          "offsets must rise from 0 to the number of entries");
  }
}

__global__ void __launch_bounds__(kEntryThreads, 5)
    keys_kernel(const __grid_constant__ KeyView view) {
  const Entries& entries = view.entries;
  check_lines(entries);
  const int64_t first = int64_t{blockIdx.x} * kPerBlock;
  const int count = smaller(entries.count - first, kPerBlock);
  if (count <= 0) return;
  const LineRange range = view.needs_lines() ? lines_of_block(entries, first, count) : LineRange{};
#pragma unroll 2
  for (int i = threadIdx.x; i < count; i += kEntryThreads) {
    const int64_t key = entries.key(first + i, entries.line_of(first + i, range), view.weights);
    GRADOPS_DEVICE_ASSERT(key >= 0, "index out of range");
    store_index(view.keys, view.wide, first + i, key);
  }
}

struct MatchPlan {
  MatchView view;
  Survey* survey;
  uint32_t* slots;
  int block_entries;
};

__global__ void __launch_bounds__(kEntryThreads)
    compare_kernel(const __grid_constant__ MatchPlan plan) {
  const int64_t first = int64_t{blockIdx.x} * kEntryThreads + threadIdx.x,
                step = gridDim.x * kEntryThreads;
  int64_t bits = 0;
  plan.view.for_each_array([&](IndexArray ours, IndexArray theirs, int64_t length) {
    for (int64_t i = first; i < length && bits == 0; i += 4 * step) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int64_t at = smaller(i + k * step, length - 1);
        bits |= ours[at] ^ theirs[at];
      }
    }
  });
  if (__syncthreads_or(bits != 0) && threadIdx.x == 0) store_relaxed(&plan.survey->differences, 1);
}

__global__ void __launch_bounds__(kEntryThreads, 5)
    check_order_kernel(const __grid_constant__ MatchPlan plan) {
  if (plan.view.comparable && plan.survey->differences == 0) return;
  const int64_t size = plan.view.order_checks();
  uint64_t descents = 0;
  bool valid = true;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kEntryThreads + threadIdx.x; i < size;
       i += int64_t{gridDim.x} * kEntryThreads) {
    valid &= plan.view.check_order_at(i, descents);
  }
  GRADOPS_DEVICE_ASSERT(valid, "the gradient's offsets or indices are out of order or range");
  auto disorder = static_cast<long long>(descents);
  for (int distance = 1; distance < kWarp; distance *= 2) {
    disorder += __shfl_xor_sync(kFullWarp, disorder, distance);
  }
  if (threadIdx.x % kWarp == 0 && disorder != 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(&plan.survey->disorder), disorder);
}

// The host does not know whether the source is out of order, so it always launches both variants,
// which mostly return at once.
template <bool kFills>
__global__ void __launch_bounds__(kEntryThreads)
    line_tables_kernel(const __grid_constant__ MatchPlan plan) {
  if (plan.survey->disorder == 0) return;
  const Entries& source = plan.view.source;
  for (int64_t entry = int64_t{blockIdx.x} * kEntryThreads + threadIdx.x; entry < source.count;
       entry += int64_t{gridDim.x} * kEntryThreads) {
    if constexpr (kFills) {
      const LineTable table = plan.view.table_of(source.line_of(entry), plan.slots);
      if (!table.is_used()) continue;
      table.probe(source.indices[entry], [&](uint32_t& slot) {
        return atomicCAS(&slot, 0, entry - table.begin + 1) == 0;
      });
    } else {
      plan.slots[2 * entry] = plan.slots[2 * entry + 1] = 0;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kEntryThreads, 5)
    match_kernel(const __grid_constant__ MatchPlan plan) {
  const MatchView& view = plan.view;
  Survey survey = plan.survey != nullptr ? *plan.survey : Survey{};
  survey.slots = plan.slots;
  const bool same = view.same_pattern(survey);
  if (!same) check_lines(view.target);
  const int64_t first = int64_t{blockIdx.x} * plan.block_entries;
  const int count = smaller(view.target.count - first, plan.block_entries);
  if (count <= 0) return;
  int64_t* found = shared_memory<BlockMemory>()->found;
  if (!same) {
    const LineRange range = lines_of_block(view.target, first, count);
    for (int i = threadIdx.x; i < count; i += kEntryThreads) {
      found[i] = view.locate(first + i, view.target.line_of(first + i, range), survey);
      GRADOPS_DEVICE_ASSERT(found[i] != MatchView::kMalformed, "index out of range");
    }
    __syncthreads();
  }
  const T* __restrict__ source = static_cast<const T*>(view.source_values);
  T* __restrict__ result = static_cast<T*>(view.result) + first * view.width;
  if (same && view.has_contiguous_values() && count * view.width * sizeof(T) % 16 == 0 &&
      (phase_of<16 / sizeof(T)>(source + first * view.width) | phase_of<16 / sizeof(T)>(result)) ==
          0) {
    const auto* from = reinterpret_cast<const uint4*>(source + first * view.width);
    for (int64_t at = threadIdx.x; at < count * view.width * sizeof(T) / 16; at += kEntryThreads)
      reinterpret_cast<uint4*>(result)[at] = from[at];
    return;
  }
  // A block has several entries only if together they are small enough for 32-bit division.
  const unsigned width = view.width;
#pragma unroll 4
  for (int64_t at = threadIdx.x; at < count * view.width; at += kEntryThreads) {
    const int i = count == 1 ? 0 : width == 1 ? at : static_cast<unsigned>(at) / width;
    const int64_t entry = same ? first + i : found[i];
    result[at] = entry < 0
                     ? T{}
                     : source[entry * view.entry_stride + view.dense_offset(at - i * view.width)];
  }
}

// Enough blocks for the entries, and for no thread to check more than kPerThread lines.
int64_t blocks_for(const Entries& entries, int64_t block_entries) {
  const int64_t lines =
      entries.storage == Storage::kCompressed ? entries.batches * entries.lines() : 0;
  return larger(ceil_div(entries.count, block_entries), ceil_div(lines, kPerBlock));
}

}  // namespace

void run(const KeyView& view, Context& context) {
  launch(keys_kernel,
         {blocks_for(view.entries, kPerBlock), kEntryThreads, sizeof(BlockMemory::lines)}, context,
         view);
}

void run(const MatchView& view, Context& context) {
  MatchPlan plan{view, nullptr, nullptr,
                 static_cast<int>(smaller(ceil_div(8 * kPerBlock, view.width), kPerBlock))};
  const auto survey = [&](auto kernel, int64_t size) {
    if (plan.survey == nullptr)
      plan.survey = static_cast<Survey*>(zeroed_scratch(sizeof(Survey), context));
    const int64_t blocks = smaller(ceil_div(size, kEntryThreads), 40 * context.multiprocessors);
    launch(kernel, {blocks, kEntryThreads}, context, plan);
  };
  if (view.comparable) survey(compare_kernel, larger(view.source.count, view.order_checks()));
  if (view.order_checks() > 0) {
    survey(check_order_kernel, view.order_checks());
    plan.slots = static_cast<uint32_t*>(context.scratch(2 * view.source.count * sizeof(uint32_t)));
    const int64_t threads = smaller(view.source.count, 4 * kEntryThreads * context.multiprocessors);
    for (const auto kernel : {line_tables_kernel<false>, line_tables_kernel<true>})
      survey(kernel, threads);
  }
  with_element_size(view.element_size, [&](auto element) {
    launch(match_kernel<decltype(element)>,
           {blocks_for(view.target, plan.block_entries), kEntryThreads, sizeof(BlockMemory)},
           context, plan);
  });
}

}  // namespace gradops::cuda
