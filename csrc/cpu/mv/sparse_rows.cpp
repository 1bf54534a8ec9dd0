// MKL has a sparse product too, but the bits of its sums change with the number of threads.
#include "cpu/mv/sparse_rows.h"

#include <atomic>

#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// A longer row is summed in a tree, which keeps its small terms.
constexpr int64_t kRunEntries = 256;
// One thread takes a whole row. The pattern engine shares a longer one between several.
constexpr int64_t kMostRowEntries = 1 << 17;
// What a row costs besides its entries, in entries.
constexpr int64_t kRowCost = 4;
// Wider features fill the pattern engine's vectors.
constexpr int kMostWidth = 16;

template <class T, int kWidth>
struct Features {
  T of[kWidth];

  GRADOPS_INLINE Features operator+(Features other) const {
    for (int i = 0; i < kWidth; ++i) other.of[i] += of[i];
    return other;
  }
};

template <class T, class Index, int kWidth>
struct SparseRows {
  using Sum = Features<T, kWidth>;
  const Index* partners;
  const T* weights;
  const Sum* features;
  uint64_t columns;
  bool inside = true;

  GRADOPS_INLINE Sum term(int64_t entry) {
    const auto column = static_cast<uint64_t>(int64_t{partners[entry]});
    if (__builtin_expect(column >= columns, false)) {
      inside = false;
      return {};
    }
    Sum product = features[column];
    for (T& feature : product.of) feature *= weights[entry];
    return product;
  }

  GRADOPS_INLINE Sum run_sum(int64_t entry, int64_t end) {
    Sum sum{};
    if (entry == end) return sum;
    for (; entry + 4 < end; entry += 4)
      sum = sum + ((term(entry) + term(entry + 1)) + (term(entry + 2) + term(entry + 3)));
    if constexpr (kWidth > 2) {
      for (; entry < end; ++entry) sum = sum + term(entry);
      return sum;
    }
    // Always computing four last terms costs less than a mispredicted branch on how many are left.
    Sum so_far[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) so_far[i] = sum = sum + term(smaller(entry + i, end - 1));
    return so_far[end - 1 - entry];
  }

  Sum tree_sum(int64_t begin, int64_t end) {
    if (end - begin <= kRunEntries) return run_sum(begin, end);
    const int64_t middle = begin + (end - begin) / 2;
    return tree_sum(begin, middle) + tree_sum(middle, end);
  }
};

template <class T, class Index, int kWidth = 1>
bool multiply(const SpmmView& view) {
  if constexpr (kWidth < kMostWidth) {
    if (view.sums.width > kWidth) return multiply<T, Index, kWidth + 1>(view);
  }
  using Sum = Features<T, kWidth>;
  const Lines& lines = view.shape.lines;
  const int64_t length = lines.entries + lines.count * kRowCost;
  // Monotonic in `place` even with malformed offsets, so every row goes to one thread.
  const auto first_row_from = [&](int64_t place) {
    if (place == 0 || place == length) return place == 0 ? 0 : lines.count;
    return partition_point(
        0, lines.count, [&](int64_t row) { return lines.offsets[row] < place - row * kRowCost; });
  };
  std::atomic<bool> done = true;
  parallel_for(length, kWidth, [&](int64_t from, int64_t to) {
    // A local copy stays in registers, because stores to the result can't change it.
    const Lines own = lines;
    SparseRows<T, Index, kWidth> rows{
        static_cast<const Index*>(own.partners.data), static_cast<const T*>(view.weights.data),
        static_cast<const Sum*>(view.features.data), static_cast<uint64_t>(own.partner_count)};
    Sum* sums = static_cast<Sum*>(view.sums.data);
    for (int64_t row = first_row_from(from), last = first_row_from(to); row < last; ++row) {
      const int64_t begin = own.offsets[row], end = own.offsets[row + 1];
      if (!offsets_are_valid(row, own.count, begin, end, own.entries) ||
          end - begin > kMostRowEntries) {
        done = false;
        return;
      }
      sums[row] = end - begin <= kRunEntries ? rows.run_sum(begin, end) : rows.tree_sum(begin, end);
    }
    if (!rows.inside) done = false;
  });
  return done;
}

}  // namespace

bool run_as_sparse_rows(const SpmmView& view) {
  const ProductShape& shape = view.shape;
  const int64_t width = view.sums.width;
  const bool suits = shape.batches == 1 && shape.heads == 1 && width <= kMostWidth &&
                     size_of(shape.type) >= 4 && shape.lines.order.data == nullptr &&
                     view.weights.index == 1 && view.features.index == width &&
                     view.sums.index == width;
  if (!suits) return false;
  const auto in = [&](auto element) {
    using T = decltype(element);
    return shape.lines.partners.wide ? multiply<T, int64_t>(view) : multiply<T, int32_t>(view);
  };
  return shape.type == Dtype::kFloat64 ? in(double{}) : in(float{});
}

}  // namespace gradops::cpu
