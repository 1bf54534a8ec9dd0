// Keys of stored entries, their order, and one tensor's values at another's entries.
#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "cpu/common/engines.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

[[noreturn]] void report_entry(const Entries& entries, int64_t entry) {
  std::string found, extents;
  const bool compressed = entries.storage == Storage::kCompressed;
  for (int d = 0; d < (compressed ? 1 : entries.dims); ++d) {
    found += (d == 0 ? "" : ", ") + std::to_string(entries.indices[d * entries.count + entry]);
    extents +=
        (d == 0 ? "" : ", ") + std::to_string(entries.extent[compressed ? entries.plain_dim : d]);
  }
  report_index(found, extents, entry);
}

// Calls `visit(entry, line)` for every entry, after checking the offsets.
template <class Visitor>
void for_each_entry(const Entries& entries, int64_t entry_elements, Visitor visit) {
  const bool compressed = entries.storage == Storage::kCompressed;
  parallel_for(
      compressed ? entries.batches * entries.lines() : 0, 1, [&](int64_t begin, int64_t end) {
        for (int64_t line = begin; line < end; ++line) {
          if (entries.line_is_valid(line)) continue;
          report_offsets(entries.offsets.from(entries.batch_of_line(line) * (entries.lines() + 1)),
                         entries.lines(), entries.per_batch);
        }
      });
  parallel_for(entries.count, entry_elements, [&](int64_t begin, int64_t end) {
    int64_t line = entries.line_of(begin);
    for (int64_t entry = begin; entry < end; ++entry) {
      while (compressed && entries.line_bound(line, 1) <= entry) ++line;
      visit(entry, line);
    }
  });
}

// A radix sort, from the lowest digit up. The result ends up in `view.keys` and `order`.
template <class Index>
void sort_entries(KeyView view, Index* order) {
  constexpr int kMostDigitBits = 16;
  const int64_t count = view.entries.count;
  const int most_bits = count >> kMostDigitBits != 0 ? kMostDigitBits : kMostDigitBits / 2;
  const int passes = static_cast<int>(ceil_div(view.key_bits(), most_bits));
  const int digit_bits = static_cast<int>(ceil_div(view.key_bits(), passes));
  std::vector<Index> spare_keys(count), spare_order(passes > 1 ? count : 0);
  Index* keys[2] = {static_cast<Index*>(view.keys), spare_keys.data()};
  Index* entries[2] = {order, spare_order.data()};
  view.keys = keys[passes % 2];
  run(view);
  for (int pass = 0; pass < passes; ++pass) {
    const int from = (passes - pass) % 2, to = 1 - from;
    const auto digit = [&](int64_t i) {
      return keys[from][i] >> (pass * digit_bits) & ((1 << digit_bits) - 1);
    };
    std::vector<Index> next((size_t{1} << digit_bits) + 1);
    for (int64_t i = 0; i < count; ++i) ++next[digit(i) + 1];
    for (size_t d = 1; d < next.size(); ++d) next[d] += next[d - 1];
    for (int64_t i = 0; i < count; ++i) {
      const Index at = next[digit(i)]++;
      keys[to][at] = keys[from][i];
      entries[to][at] = pass == 0 ? static_cast<Index>(i) : entries[from][i];
    }
  }
}

Survey survey_source(const MatchView& view) {
  std::atomic<uint64_t> differences{0}, disorder{0};
  if (view.comparable) {
    view.for_each_array([&](IndexArray ours, IndexArray theirs, int64_t length) {
      parallel_for(length, 1, [&](int64_t begin, int64_t end) {
        int64_t bits = 0;
        for (int64_t i = begin; i < end; ++i) bits |= ours[i] ^ theirs[i];
        differences |= static_cast<uint64_t>(bits);
      });
    });
    if (differences == 0) return {};
  }
  parallel_for(view.order_checks(), 1, [&](int64_t begin, int64_t end) {
    uint64_t descents = 0;
    for (int64_t i = begin; i < end; ++i) {
      if (view.check_order_at(i, descents)) continue;
      throw MalformedIndices(
          "must be matched with a tensor whose offsets and indices are in order and range, but "
          "they aren't at position " +
          std::to_string(i));
    }
    disorder += descents;
  });
  return {differences, disorder, nullptr};
}

std::vector<uint32_t> line_tables(const MatchView& view) {
  const Entries& source = view.source;
  std::vector<uint32_t> slots(2 * source.count);
  parallel_for(source.batches * source.lines(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const LineTable table = view.table_of(line, slots.data());
      for (int64_t entry = table.begin; table.is_used() && entry < table.end; ++entry) {
        table.probe(source.indices[entry], [&](uint32_t& slot) {
          if (slot != 0) return false;
          slot = static_cast<uint32_t>(entry - table.begin + 1);
          return true;
        });
      }
    }
  });
  return slots;
}

}  // namespace

void report_offsets(IndexArray offsets, int64_t lines, int64_t entries) {
  int64_t at = 0;
  if (offsets[0] == 0) {
    while (at < lines && offsets[at + 1] >= offsets[at] && offsets[at + 1] <= entries) ++at;
    at = smaller(at + 1, lines);
  }
  throw MalformedIndices("must rise from 0 to the number of entries, " + std::to_string(entries) +
                         ", but has " + std::to_string(offsets[at]) + " at position " +
                         std::to_string(at));
}

void report_index(const std::string& found, const std::string& extents, int64_t entry) {
  throw MalformedIndices("must be at least 0 and below (" + extents + "), but has (" + found +
                         ") at position " + std::to_string(entry));
}

void report_unsorted(int64_t entry) {
  throw MalformedIndices("must be in range and, if marked coalesced, sorted, but entry " +
                         std::to_string(entry) + " is not");
}

void run(const KeyView& view) {
  for_each_entry(view.entries, 1, [&](int64_t entry, int64_t line) {
    const int64_t key = view.entries.key(entry, line, view.weights);
    if (key < 0) report_entry(view.entries, entry);
    store_index(view.keys, view.wide, entry, key);
  });
}

void run(const SortView& view) {
  if (view.keys.wide) {
    sort_entries(view.keys, static_cast<int64_t*>(view.order));
  } else {
    sort_entries(view.keys, static_cast<int32_t*>(view.order));
  }
}

void run(const MatchView& view) {
  Survey survey = survey_source(view);
  std::vector<uint32_t> slots = survey.disorder != 0 ? line_tables(view) : std::vector<uint32_t>();
  survey.slots = slots.data();
  with_element_size(view.element_size, [&](auto element) {
    using T = decltype(element);
    const auto copy = [&](int64_t entry, int64_t found) {
      const T* source = static_cast<const T*>(view.source_values);
      T* result = static_cast<T*>(view.result) + entry * view.width;
      for (int64_t i = 0; i < view.width; ++i) {
        result[i] = found < 0 ? T{} : source[found * view.entry_stride + view.dense_offset(i)];
      }
    };
    if (view.same_pattern(survey)) {
      return parallel_for(view.target.count, view.width, [&](int64_t begin, int64_t end) {
        for (int64_t entry = begin; entry < end; ++entry) copy(entry, entry);
      });
    }
    for_each_entry(view.target, view.width, [&](int64_t entry, int64_t line) {
      const int64_t found = view.locate(entry, line, survey);
      if (found == MatchView::kMalformed) report_entry(view.target, entry);
      copy(entry, found);
    });
  });
}

}  // namespace gradops::cpu
