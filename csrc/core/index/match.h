// Reads a strided or sparse `source` at the stored entries of a sparse `target`.
#pragma once

#include "core/index/entries.h"

namespace gradops {

// What a first pass over the index arrays found. It decides how the source is searched.
struct Survey {
  uint64_t differences;  // not 0 if the two patterns differ
  uint64_t disorder;     // descents within the source's lines, modulo 2⁶⁴ until the pass ends
  uint32_t* slots;       // of the LineTables, if there is disorder
};

// Finds an index in a long line that is out of order, where scanning for each would take quadratic
// time. A line's open-addressed table is slots [2 * begin, 2 * end). A slot holds 1 + an entry's
// position in the line, or 0.
struct LineTable {
  uint32_t* slots;
  int64_t begin, end;

  GRADOPS_INLINE bool is_used() const { return end - begin > 64 && end - begin < UINT32_MAX; }

  // Calls `visit(slot)` for the slots where `index` may be, until it returns true.
  template <class Visitor>
  GRADOPS_INLINE void probe(int64_t index, Visitor visit) const {
    const auto size = static_cast<uint64_t>(2 * (end - begin));
    uint64_t at = (static_cast<uint64_t>(index) * 0x9e3779b97f4a7c15U >> 20) % size;
    for (uint64_t tries = 0; tries < size && !visit(slots[2 * begin + at]); ++tries)
      at = at + 1 == size ? 0 : at + 1;
  }
};

struct MatchView {
  static constexpr int64_t kMissing = -1, kMalformed = -2;

  Entries target, source;
  // Source and target have equal storage and counts, so their patterns may be identical.
  bool comparable = false;
  // Maps target coordinates to an element (strided source), a row-major position (coordinates) or
  // a line (compressed).
  Weights weights;
  const void* source_values = nullptr;
  int64_t entry_stride = 1;
  // Each entry's dense block: `width` elements, laid out in the source as these dims say.
  int64_t width = 1;
  int dense_dims = 0;
  int64_t dense_extent[kMaxSparseDims] = {};
  Weights dense_strides;
  int element_size = 0;
  void* result = nullptr;  // [target.count, width]

  // Calls `visit(source array, target array, length)` for the index arrays of comparable tensors.
  template <class Visitor>
  GRADOPS_INLINE void for_each_array(Visitor visit) const {
    const bool compressed = source.storage == Storage::kCompressed;
    visit(source.indices, target.indices, source.count * (compressed ? 1 : source.dims));
    if (compressed) visit(source.offsets, target.offsets, source.batches * (source.lines() + 1));
  }

  // Only a compressed source may be out of order.
  GRADOPS_INLINE int64_t order_checks() const {
    if (source.storage != Storage::kCompressed) return 0;
    return larger(source.count, source.batches * source.lines());
  }

  // Adds position i of the source's index arrays to `disorder`; false if they are malformed there.
  GRADOPS_INLINE bool check_order_at(int64_t i, uint64_t& disorder) const {
    if (i < source.count) {
      const int64_t index = source.indices[i];
      if (index < 0 || index >= source.extent[source.plain_dim]) return false;
      disorder += descends_at(i);
    }
    if (i < source.batches * source.lines()) {
      if (!source.line_is_valid(i)) return false;
      const int64_t begin = source.line_bound(i, 0);
      // A descent from one line into the next is no disorder.
      if (begin < source.line_bound(i, 1)) disorder -= descends_at(begin);
    }
    return true;
  }

  GRADOPS_INLINE LineTable table_of(int64_t line, uint32_t* slots) const {
    return {slots, source.line_bound(line, 0), source.line_bound(line, 1)};
  }

  GRADOPS_INLINE bool same_pattern(const Survey& survey) const {
    return comparable && survey.differences == 0;
  }

  // The source entry (for a strided source, the element) at the target's `entry` in `line`.
  GRADOPS_INLINE int64_t locate(int64_t entry, int64_t line, const Survey& survey) const {
    int64_t key = 0, plain = 0;
    const bool inside = target.for_each_coordinate(entry, line, [&](int dim, int64_t coordinate) {
      key += coordinate * weights.of[dim];
      if (dim == source.plain_dim) plain = coordinate;
    });
    if (!inside) return kMalformed;
    if (source.storage == Storage::kStrided) return key;
    if (source.storage == Storage::kCoordinates) return find_key(key);
    return find_in_line(key, plain, survey);
  }

  GRADOPS_INLINE bool has_contiguous_values() const {
    return entry_stride == width &&
           (dense_dims == 0 || (dense_dims == 1 && dense_strides.of[0] == 1));
  }

  GRADOPS_INLINE int64_t dense_offset(int64_t element) const {
    int64_t offset = 0;
    for (int d = dense_dims - 1; d > 0; --d) {
      offset += element % dense_extent[d] * dense_strides.of[d];
      element /= dense_extent[d];
    }
    return offset + element * dense_strides.of[0];
  }

 private:
  GRADOPS_INLINE uint64_t descends_at(int64_t i) const {
    return i > 0 && source.indices[i] < source.indices[i - 1] ? 1 : 0;
  }

  GRADOPS_INLINE int64_t find_key(int64_t key) const {
    const int64_t found = partition_point(
        0, source.count, [&](int64_t i) { return source.key(i, 0, weights) < key; });
    return found < source.count && source.key(found, 0, weights) == key ? found : kMissing;
  }

  // torch asks for sorted lines but does not check, and some of its own products leave them
  // unsorted.
  GRADOPS_INLINE int64_t find_in_line(int64_t line, int64_t plain, const Survey& survey) const {
    const LineTable table = table_of(line, survey.slots);
    const int64_t end = table.end;
    int64_t found = table.begin;
    if (survey.disorder == 0) {
      found = partition_point(found, end, [&](int64_t i) { return source.indices[i] < plain; });
    } else if (table.is_used()) {
      found = end;
      // Takes the earliest of repeated indices, in whatever order they entered the table.
      table.probe(plain, [&](uint32_t slot) {
        const int64_t entry = table.begin + slot - 1;
        if (slot != 0 && entry < found && source.indices[entry] == plain) found = entry;
        return slot == 0;
      });
    } else {
      while (found < end && source.indices[found] != plain) ++found;
    }
    return found < end && source.indices[found] == plain ? found : kMissing;
  }
};

}  // namespace gradops
