#include "cpu/index/offsets.h"

#include <algorithm>
#include <numeric>

#include "cpu/common/engines.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// A branch at the end of each line would mostly be mispredicted. So every entry writes its line's
// end, the last one wins, and an empty line then takes the end of the one before.
template <class Index>
void write_ends(const Index* sorted, int64_t entries, int64_t first, int64_t last, int64_t* ends) {
  constexpr int kRun = 16;
  const Index* entry = std::lower_bound(sorted, sorted + entries, first);
  const Index* end = std::lower_bound(entry, sorted + entries, last);
  const auto write = [=](const Index* at) { ends[*at] = at - sorted + 1; };
  std::fill(ends + first, ends + last, entry - sorted);
  for (; end - entry > kRun; entry += kRun) {
    if (entry[0] == entry[kRun]) continue;
    for (int k = 0; k < kRun; ++k) write(entry + k);
  }
  for (; entry < end; ++entry) write(entry);
  std::partial_sum(ends + first, ends + last, ends + first,
                   [](int64_t before, int64_t own) { return std::max(before, own); });
}

}  // namespace

void write_offsets(IndexArray sorted, int64_t entries, int64_t lines, int64_t* offsets) {
  offsets[0] = 0;
  parallel_for(lines, 1 + entries / larger(lines, 1), [=](int64_t first, int64_t last) {
    if (sorted.wide) {
      write_ends(static_cast<const int64_t*>(sorted.data), entries, first, last, offsets + 1);
    } else {
      write_ends(static_cast<const int32_t*>(sorted.data), entries, first, last, offsets + 1);
    }
  });
}

void check_sorted(const int64_t* sorted, int64_t entries, int64_t lines) {
  parallel_for(entries, 1, [=](int64_t begin, int64_t end) {
    for (int64_t entry = begin; entry < end; ++entry) {
      if (sorted[entry] < larger(entry > 0 ? sorted[entry - 1] : 0, 0) || sorted[entry] >= lines)
        report_unsorted(entry);
    }
  });
}

bool may_be_sorted(IndexArray index, int64_t entries) {
  constexpr int64_t kSamples = 64;
  const int64_t step = ceil_div(entries, kSamples);
  for (int64_t entry = step; entry < entries; entry += step) {
    if (index[entry] < index[entry - step]) return false;
  }
  return true;
}

}  // namespace gradops::cpu
