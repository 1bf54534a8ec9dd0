// Groups entries with a counting sort for each side.
#include "core/index/grouping.h"

#include <atomic>

#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// Fewer entries don't repay waking other threads.
constexpr int64_t kParallelEntries = 1 << 14;

bool is_valid(const GroupingView& view, int side) {
  bool valid = true;
  for (int64_t i = 0; i < view.given_length(side); ++i) valid &= view.is_valid(side, i);
  return valid;
}

void copy_compressed(const GroupingView& view) {
  const GroupingView::Side& rows = view.sides[0];
  for (int64_t i = 0; i <= rows.extent; ++i) rows.offsets.set(i, rows.given[i]);
  for (int64_t entry = 0; entry < view.count; ++entry)
    rows.partners.set(entry, view.line_of(1, entry));
}

// Sorts the entries of some lines, and returns whether one moved. It reads all entries, but needs
// nothing from the other lines' threads. `view` is a copy, so the compiler knows that no store
// changes it.
template <int kSide>
bool sort_lines(const GroupingView view, LineRange lines) {
  const GroupingView::Side& own = view.sides[kSide];
  const auto is_ours = [&](int64_t line) { return line >= lines.first && line < lines.last; };
  // offsets[line + 1] is first the line's length, then its next free place, and so at last its end.
  const auto advance = [&](int64_t line) {
    const int64_t before = own.offsets[line + 1];
    own.offsets.set(line + 1, before + 1);
    return before;
  };
  for (int64_t line = lines.first; line < lines.last; ++line) own.offsets.set(line + 1, 0);
  int64_t start = 0;
  for (int64_t entry = 0; entry < view.count; ++entry) {
    const int64_t line = view.line_of(kSide, entry);
    start += line < lines.first;
    if (is_ours(line)) advance(line);
  }
  for (int64_t line = lines.first; line < lines.last; ++line) {
    const int64_t length = own.offsets[line + 1];
    own.offsets.set(line + 1, start);
    start += length;
  }
  bool moved = false;
  for (int64_t entry = 0, partner = 0; entry < view.count; ++entry) {
    const int64_t line = view.line_of(kSide, entry);
    if (!is_ours(line)) continue;
    if (view.compressed) {
      while (view.sides[0].given[partner + 1] <= entry) ++partner;
    } else {
      partner = view.line_of(1 - kSide, entry);
    }
    const int64_t place = advance(line);
    own.partners.set(place, partner);
    own.order.set(place, entry);
    moved |= place != entry;
  }
  return moved;
}

}  // namespace

void run(const GroupingView& view) {
  if (!is_valid(view, 0) || !is_valid(view, 1)) {
    *view.findings = kFoundMalformed;
    return;
  }
  for (const GroupingView::Side& side : view.sides) side.offsets.set(0, 0);
  if (view.compressed) copy_compressed(view);
  const int64_t sides = view.compressed ? 1 : 2;
  const bool is_parallel = view.count >= kParallelEntries;
  const int64_t pieces = is_parallel ? larger(count_threads() / sides, 1) : 1;
  std::atomic<uint32_t> found = 0;
  parallel_for(sides * pieces, is_parallel ? view.count : 1, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int side = task < pieces ? 1 : 0;
      const int64_t piece = task % pieces, count = view.lines(side);
      const LineRange lines{count * piece / pieces, count * (piece + 1) / pieces};
      if (side == 0 ? sort_lines<0>(view, lines) : sort_lines<1>(view, lines))
        found |= found_reordered(side);
    }
  });
  *view.findings = found;
}

}  // namespace gradops::cpu
