// Presents any part of a view to the kernels as a Box, through small buffers where its strides
// or a permutation don't suit them.
#pragma once

#include <optional>
#include <vector>

#include "core/slice/registry.h"
#include "core/slice/views.h"
#include "cpu/common/kernels.h"

namespace gradops::cpu {

struct Range {
  int64_t begin = 0, size = 1;
};

// The `index`-th piece of `size` out of `total`.
inline Range piece_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, smaller(size, total - index * size)};
}

struct Region {
  int64_t batch = 0;
  Range slabs, rows, columns;
};

// Copies a [slabs, rows, columns] box. Row r of a side with an order is its row order[r].
struct BoxSide {
  char* data;
  int64_t slab, row, column;
  IndexArray order{};
};
void copy_box(const BoxSide& from, const BoxSide& to, int64_t slabs, int64_t rows, int64_t columns,
              int element_size);

// Each thread has a Stager of its own. It throws BadLabel for a label that is out of range.
class Stager {
 public:
  Stager(const SliceView& view, IndexArray order)
      : view_(view), order_(order), traits_(traits_of(view.formula)) {}

  // The box stays valid until the next call. Only a region at row 0 has per-slice outputs. With
  // `groups`, the region's rows are those groups, which stand for the slabs of per-slice operands.
  const Box& open(const Region& region, std::optional<Range> groups = {});

  // Writes back what the kernels stored in the box.
  void commit();

 private:
  using Buffer = std::vector<double>;

  // An operand's part of the region.
  struct Part {
    BoxSide side;
    int64_t slabs, rows;
    int element_size;
  };

  Part elements_of(const Operand& operand) const;
  Part slices_of(const Operand& operand, int element_size) const;
  Part slices_of(int position) const;
  BoxOperand place(const Operand& operand, const Part& part, Buffer& buffer, bool is_read);
  void copy(const Part& part, Buffer& buffer, bool inwards) const;
  template <class A>
  void resolve_labels();

  const SliceView& view_;
  IndexArray order_;
  FormulaTraits traits_;
  Region region_;
  std::optional<Range> groups_;
  Box box_;
  Buffer a_, b_, result_, per_slice_[kMostPerSlice], labels_;
};

}  // namespace gradops::cpu
