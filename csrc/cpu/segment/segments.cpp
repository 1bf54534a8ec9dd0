// The CPU segment engine's driver. Entries are cut into equal tiles, and a task takes the groups
// that begin in its tile. Groups too long for one thread go to the slice engine afterwards.
#include <algorithm>
#include <mutex>
#include <string>
#include <utility>

#include "core/slice/trace.h"
#include "cpu/common/engines.h"
#include "cpu/common/staging.h"
#include "cpu/common/threads.h"
#include "cpu/segment/table.h"
#include "cpu/slice/slices.h"

namespace gradops::cpu {
namespace {

// Consecutive groups: the first begins at `first_entry`, and `offsets` count from there.
struct Groups {
  int64_t first_entry = 0;
  int64_t first = 0;  // the number of the first group, if offsets give the groups
  std::vector<int64_t> offsets;
};

// Returns a negative number unless the offsets are non-negative and never fall.
template <class Index>
int64_t rebase(const Index* from, int64_t groups, int64_t* to) {
  Index signs = from[0];
  to[0] = 0;
  for (int64_t i = 1; i <= groups; ++i) {
    // Unsigned, because the difference of two malformed offsets may overflow.
    const auto value = static_cast<std::make_unsigned_t<Index>>(from[i]);
    signs |= from[i] | static_cast<Index>(value - from[i - 1]);
    to[i] = static_cast<Index>(value - from[0]);
  }
  return signs;
}

// Every offset, even a malformed one, falls to one of the batch's tiles and is checked there.
void groups_from_offsets(const OffsetGroups& source, int64_t batch, int64_t entries, Range tile,
                         Groups& groups) {
  const IndexArray offsets = source.offsets.from(batch * (source.groups + 1));
  const auto first_group_from = [&](int64_t entry) {
    if (entry == 0 || entry == entries) return entry == 0 ? 0 : source.groups;
    return partition_point(0, source.groups, [&](int64_t group) { return offsets[group] < entry; });
  };
  const int64_t first = first_group_from(tile.begin),
                last = first_group_from(tile.begin + tile.size);
  if (first > last || offsets[0] != 0 || offsets[source.groups] != entries ||
      offsets[last] > entries) {
    report_offsets(offsets, source.groups, entries);
  }
  groups.offsets.resize(last - first + 1);
  const void* from = offsets.from(first).data;
  const int64_t signs =
      offsets.wide ? rebase(static_cast<const int64_t*>(from), last - first, groups.offsets.data())
                   : rebase(static_cast<const int32_t*>(from), last - first, groups.offsets.data());
  if (signs < 0) report_offsets(offsets, source.groups, entries);
  groups.first_entry = batch * entries + offsets[first];
  groups.first = first;
}

// Where one dim of the keys changes from an entry to the next, sets that entry's step to the sign
// of the change. Returns whether the keys are in range.
template <class Index>
bool note_steps(const Index* keys, uint64_t extent, Range entries, int64_t* steps) {
  uint64_t largest = 0;
  for (int64_t i = 0; i < entries.size; ++i) {
    const int64_t key = keys[entries.begin + i], previous = keys[larger(entries.begin + i - 1, 0)];
    const int64_t step =
        static_cast<int64_t>(key > previous) - static_cast<int64_t>(key < previous);
    steps[i] = step | (steps[i] & (static_cast<int64_t>(step != 0) - 1));
    largest = std::max(largest, static_cast<uint64_t>(key));
  }
  return largest < extent;
}

[[noreturn]] void report_keys(const KeyGroups& keys, int64_t entry) {
  while (keys.in_range(entry) && (entry == 0 || keys.compare(entry - 1, entry) <= 0)) ++entry;
  report_unsorted(entry);
}

void groups_from_keys(const KeyGroups& keys, int64_t entries, Range tile, Groups& groups) {
  // `offsets` first holds the result of `note_steps`. The offsets overwrite only steps that have
  // been read.
  std::vector<int64_t>& offsets = groups.offsets;
  offsets.assign(tile.size + 1, 0);
  bool in_range = true;
  for (int d = keys.dims - 1; d >= 0; --d) {
    const void* row = keys.keys.from(d * keys.dim_stride).data;
    in_range &=
        keys.keys.wide
            ? note_steps(static_cast<const int64_t*>(row), keys.extent[d], tile, offsets.data())
            : note_steps(static_cast<const int32_t*>(row), keys.extent[d], tile, offsets.data());
  }
  if (tile.begin == 0) offsets[0] = 1;
  int64_t count = 0, signs = 0, entry = tile.begin;
  for (int64_t i = 0; i < tile.size; ++i) {
    const int64_t step = offsets[i];
    offsets[count] = entry++;
    count += step & 1;
    signs |= step;
  }
  if (!in_range || signs < 0) report_keys(keys, tile.begin);
  while (count > 0 && entry < entries && keys.compare(entry - 1, entry) == 0) ++entry;
  offsets[count] = entry;
  offsets.resize(count + 1);
  groups.first_entry = offsets[0];
  for (int64_t& offset : offsets) offset -= groups.first_entry;
}

void check_order(IndexArray order, int64_t entries) {
  parallel_for(entries, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (order[i] >= 0 && order[i] < entries) continue;
      throw MalformedIndices("must order " + std::to_string(entries) + " entries, but has " +
                             std::to_string(order[i]) + " at position " + std::to_string(i));
    }
  });
}

struct LongGroup {
  int64_t number;
  Range entries;
};

void run_long_group(const SegmentView& view, LongGroup group, const FormulaKernels& kernels) {
  const Range entries = group.entries;
  SliceView slices = view.values;
  slices.length = entries.size;
  for (Operand& operand : slices.per_slice) {
    if (operand.data == nullptr) continue;
    operand.data =
        static_cast<char*>(operand.data) + group.number * std::exchange(operand.along, 0) *
                                               size_of(accumulation_type(slices.input_type));
  }
  if (view.order.data != nullptr)
    return run_slices(slices, view.order.from(entries.begin), kernels);
  for (Operand* operand : {&slices.a, &slices.b, &slices.result}) {
    if (operand->data == nullptr) continue;
    operand->data = static_cast<char*>(operand->data) +
                    entries.begin * operand->along * size_of(slices.input_type);
  }
  run_slices(slices, {}, kernels);
}

}  // namespace

void run(const SegmentView& view) {
  if (view.by_index.index.data != nullptr) {
    if (segment_trace.on) segment_trace.facts = {{"table", 1}};
    return run_table(view);
  }
  const SliceView& values = view.values;
  if (view.order.data != nullptr) check_order(view.order, values.length);
  const FormulaKernels kernels = best_kernels().for_segments(values.formula, values.input_type);
  const int64_t columns = smaller(values.inner, kMostColumns),
                strips = ceil_div(values.inner, columns);
  const int64_t batches = view.by_offsets.batches, entries = values.length / batches;
  const int64_t tile_entries = smaller(kTaskElements / columns, entries),
                tiles = ceil_div(entries, tile_entries);
  std::vector<LongGroup> long_groups;
  std::mutex long_groups_mutex;

  parallel_for(
      values.outer * batches * tiles, tile_entries * values.inner, [&](int64_t begin, int64_t end) {
        Stager stager(values, view.order);
        Groups groups;
        for (int64_t task = begin; task < end; ++task) {
          const Range tile = piece_of(entries, tile_entries, task % tiles);
          const int64_t outer = task / tiles / batches;
          if (view.by_offsets.offsets.data != nullptr) {
            groups_from_offsets(view.by_offsets, task / tiles % batches, entries, tile, groups);
          } else {
            groups_from_keys(view.by_keys, entries, tile, groups);
          }
          // Only the last group with entries can be longer than the tile.
          const std::vector<int64_t>& offsets = groups.offsets;
          auto count = static_cast<int64_t>(offsets.size()) - 1;
          while (count > 0 && offsets[count - 1] == offsets[count]) --count;
          if (count > 0 && (offsets[count] - offsets[count - 1]) * columns > kMostWholeElements) {
            --count;
            const std::lock_guard<std::mutex> lock(long_groups_mutex);
            if (outer == 0)
              long_groups.push_back(
                  {groups.first + count,
                   {groups.first_entry + offsets[count], offsets[count + 1] - offsets[count]}});
          }
          for (int64_t strip = 0; offsets[count] > 0 && strip < strips; ++strip) {
            const Region region{0,
                                {outer, 1},
                                {groups.first_entry, offsets[count]},
                                piece_of(values.inner, columns, strip)};
            kernels.grouped(stager.open(region, Range{groups.first, count}), offsets.data(), count);
            stager.commit();
          }
        }
      });
  for (const LongGroup group : long_groups) run_long_group(view, group, kernels);
  if (segment_trace.on) {
    segment_trace.facts = {{"tile_entries", kTaskElements / columns},
                           {"most_whole_entries", kMostWholeElements / columns},
                           {"has_long_group", !long_groups.empty()}};
  }
}

}  // namespace gradops::cpu
