// Groups named by an index in any order. Their maxima and sums are gathered in a table, which needs
// no sort and reads the values in the order in which they lie.
#include "cpu/segment/table.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "cpu/common/engines.h"
#include "cpu/common/kernels.h"
#include "cpu/common/staging.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

constexpr int64_t kBlockElements = 1024;

// kHeads is the number of heads, or 0 if that is known only at run time.
template <class Index, int kHeads>
class Table {
 public:
  explicit Table(const SegmentView& view)
      : values_(view.values),
        index_(static_cast<const Index*>(view.by_index.index.data)),
        cells_(view.by_index.groups * heads()),
        kernels_(best_kernels().for_table(values_.formula, values_.input_type)) {
    // Each part of the entries has its own table. The number of parts must not depend on the number
    // of threads, or the result's bits would.
    constexpr int64_t kMostParts = 16, kLeastPartElements = 1 << 15, kLeastElementsForCell = 8;
    parts_ = std::clamp<int64_t>(
        values_.length * heads() / larger(kLeastPartElements, kLeastElementsForCell * cells_), 1,
        kMostParts);
  }

  void run() {
    if (kernels_.magnitudes != nullptr) {
      references_ = reduce(
          kernels_.lowest_max, [](float a, float b) { return b > a ? b : a; },
          [&](Range block, float* magnitudes) { kernels_.magnitudes(box_of(block), magnitudes); });
    }
    // Sums in double, because a running sum in float would lose the small terms.
    const std::vector<double> exact = reduce(0.0, std::plus{}, [&](Range block, float* terms) {
      gather(references_, block, terms);
      kernels_.terms(box_of(block), terms, terms);
    });
    const std::vector<float> sums(exact.begin(), exact.end());
    parallel_for(values_.length, heads(), [&](int64_t begin, int64_t end) {
      float own_references[kBlockElements] = {}, own_sums[kBlockElements];
      // Blocks begin at the same entries for any number of threads, because the other lanes of a
      // vector can change which arithmetic an element gets.
      for_each_block({begin, end - begin}, [&](Range block) {
        gather(references_, block, own_references);
        gather(sums, block, own_sums);
        kernels_.map(box_of(block), own_references, own_sums);
      });
    });
  }

 private:
  int64_t heads() const { return kHeads != 0 ? kHeads : values_.inner; }

  // The blocks that begin among `entries`.
  template <class Visitor>
  void for_each_block(Range entries, Visitor visit) const {
    const int64_t size = kBlockElements / heads();
    for (int64_t block = ceil_div(entries.begin, size); block * size < entries.begin + entries.size;
         ++block)
      visit(piece_of(values_.length, size, block));
  }

  Box box_of(Range block) const {
    const auto part_of = [&](const Operand& operand) -> BoxOperand {
      if (operand.data == nullptr) return {};
      return {static_cast<char*>(operand.data) +
              block.begin * heads() * size_of(values_.input_type)};
    };
    Box box{part_of(values_.a), part_of(values_.b), part_of(values_.result)};
    box.rows = block.size * heads();
    box.options = values_.options;
    return box;
  }

  // Calls `visit(cell, element)` for each element of the block.
  template <class Cell, class Visitor>
  GRADOPS_INLINE void for_each_cell(Cell* table, Range block, float* elements,
                                    Visitor visit) const {
    const Index* index = index_ + block.begin;
    const int64_t width = heads();
    for (int64_t entry = 0; entry < block.size; ++entry) {
      Cell* __restrict cells = table + index[entry] * width;
      float* __restrict own = elements + entry * width;
      for (int64_t head = 0; head < width; ++head) visit(cells[head], own[head]);
    }
  }

  void gather(const std::vector<float>& table, Range block, float* elements) const {
    if (table.empty()) return;
    for_each_cell(table.data(), block, elements,
                  [](float cell, float& element) { element = cell; });
  }

  // Combines, for each cell, the numbers that `evaluate(block, numbers)` gives its elements.
  template <class Cell, class Combine, class Evaluate>
  std::vector<Cell> reduce(Cell empty, Combine combine, Evaluate evaluate) const {
    std::vector<Cell> tables(parts_ * cells_, empty);
    const int64_t part_entries = ceil_div(values_.length, parts_);
    parallel_for(parts_, part_entries * heads(), [&](int64_t begin, int64_t end) {
      float numbers[kBlockElements] = {};
      for (int64_t part = begin; part < end; ++part) {
        for_each_block(piece_of(values_.length, part_entries, part), [&](Range block) {
          evaluate(block, numbers);
          for_each_cell(tables.data() + part * cells_, block, numbers,
                        [&](Cell& cell, float number) { cell = combine(cell, number); });
        });
      }
    });
    for (int64_t part = 1; part < parts_; ++part) {
      std::transform(tables.data(), tables.data() + cells_, tables.data() + part * cells_,
                     tables.data(), combine);
    }
    tables.resize(cells_);
    return tables;
  }

  const SliceView& values_;
  const Index* index_;
  int64_t cells_, parts_ = 1;
  TableKernels kernels_;
  std::vector<float> references_;
};

template <class Index>
void run_table_of(const SegmentView& view) {
  switch (view.values.inner) {
    case 1:
      return Table<Index, 1>(view).run();
    case 2:
      return Table<Index, 2>(view).run();
    case 4:
      return Table<Index, 4>(view).run();
    case 8:
      return Table<Index, 8>(view).run();
    default:
      return Table<Index, 0>(view).run();
  }
}

// Uses only sign bits and ORs, which every instruction set can vectorise.
template <class Index>
IndexSurvey survey(const Index* index, int64_t entries, int64_t bound) {
  std::atomic<uint64_t> all_bits = 0, any_beyond = 0, any_falls = 0;
  parallel_for(entries, 1, [&](int64_t begin, int64_t end) {
    const auto at = [&](int64_t entry) { return static_cast<uint64_t>(index[entry]); };
    const auto last = static_cast<uint64_t>(bound - 1);
    uint64_t bits = at(0), beyond = last - at(0), falls = 0;
    for (int64_t entry = larger(begin, 1); entry < end; ++entry)
      bits |= at(entry), beyond |= last - at(entry), falls |= at(entry) - at(entry - 1);
    all_bits |= bits, any_beyond |= beyond, any_falls |= falls;
  });
  if ((all_bits | any_beyond) >> 63 != 0) {
    const Index* bad =
        std::find_if(index, index + entries, [&](Index i) { return i < 0 || i >= bound; });
    report_index(std::to_string(*bad), std::to_string(bound), bad - index);
  }
  return {any_falls >> 63 == 0, smaller(static_cast<int64_t>(all_bits), bound - 1) + 1};
}

}  // namespace

IndexSurvey survey_index(IndexArray index, int64_t entries, int64_t bound) {
  return index.wide ? survey(static_cast<const int64_t*>(index.data), entries, bound)
                    : survey(static_cast<const int32_t*>(index.data), entries, bound);
}

void run_table(const SegmentView& view) {
  view.by_index.index.wide ? run_table_of<int64_t>(view) : run_table_of<int32_t>(view);
}

}  // namespace gradops::cpu
