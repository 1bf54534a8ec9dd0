#include "cpu/common/staging.h"

#include <algorithm>
#include <string>

#include "cpu/slice/bad_label.h"

namespace gradops::cpu {
namespace {

template <class T>
void copy_line(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t count) {
  if (from_step == 0 && to_step == 1) {
    std::fill_n(to, count, *from);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  }
}

template <class T>
void copy_slab(const T* source, const BoxSide& from, T* target, const BoxSide& to, int64_t rows,
               int64_t columns) {
  if (columns == 1 && from.order.data == nullptr && to.order.data == nullptr) {
    return copy_line(source, from.row, target, to.row, rows);
  }
  const auto start = [](const BoxSide& side, int64_t row) {
    return (side.order.data != nullptr ? side.order[row] : row) * side.row;
  };
  // A transposing copy goes in narrow strips, whose cache lines last from one row to the next.
  const int64_t strip = from.column > 1 || to.column > 1 ? 8 : columns;
  for (int64_t left = 0; left < columns; left += strip) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_line(source + start(from, row) + left * from.column, from.column,
                target + start(to, row) + left * to.column, to.column,
                smaller(strip, columns - left));
    }
  }
}

}  // namespace

void copy_box(const BoxSide& from, const BoxSide& to, int64_t slabs, int64_t rows, int64_t columns,
              int element_size) {
  with_element_size(element_size, [&](auto element) {
    using T = decltype(element);
    for (int64_t slab = 0; slab < slabs; ++slab) {
      copy_slab(reinterpret_cast<const T*>(from.data) + slab * from.slab, from,
                reinterpret_cast<T*>(to.data) + slab * to.slab, to, rows, columns);
    }
  });
}

const Box& Stager::open(const Region& region, std::optional<Range> groups) {
  region_ = region;
  groups_ = groups;
  box_.slabs = region.slabs.size;
  box_.rows = region.rows.size;
  box_.columns = region.columns.size;
  box_.options = view_.options;
  box_.a = place(view_.a, elements_of(view_.a), a_, true);
  if (traits_.inputs == 2) box_.b = place(view_.b, elements_of(view_.b), b_, true);
  if (traits_.maps) box_.result = place(view_.result, elements_of(view_.result), result_, false);
  for (int i = 0; i < traits_.per_slice; ++i) {
    const bool is_read = i < traits_.read_per_slice;
    box_.per_slice[i] = is_read || groups || region.rows.begin == 0
                            ? place(view_.per_slice[i], slices_of(i), per_slice_[i], is_read)
                            : BoxOperand{};
  }
  if (traits_.labelled)
    view_.input_type == Dtype::kFloat64 ? resolve_labels<double>() : resolve_labels<float>();
  return box_;
}

void Stager::commit() {
  const auto is_staged = [](const BoxOperand& operand, const Buffer& buffer) {
    return operand.data != nullptr && operand.data == buffer.data();
  };
  if (is_staged(box_.result, result_)) copy(elements_of(view_.result), result_, false);
  for (int i = traits_.read_per_slice; i < traits_.per_slice; ++i) {
    if (is_staged(box_.per_slice[i], per_slice_[i])) copy(slices_of(i), per_slice_[i], false);
  }
}

Stager::Part Stager::elements_of(const Operand& operand) const {
  const int size = size_of(view_.input_type);
  const bool permuted = order_.data != nullptr;
  const int64_t first =
      view_.batch_offset(operand, region_.batch) + region_.slabs.begin * operand.outer +
      (permuted ? 0 : region_.rows.begin * operand.along) + region_.columns.begin * operand.inner;
  return {{static_cast<char*>(operand.data) + first * size, operand.outer, operand.along,
           operand.inner, permuted ? order_.from(region_.rows.begin) : IndexArray{}},
          box_.slabs,
          box_.rows,
          size};
}

Stager::Part Stager::slices_of(const Operand& operand, int element_size) const {
  if (operand.data == nullptr) return {};
  const int64_t first =
      view_.batch_offset(operand, region_.batch) + region_.slabs.begin * operand.outer +
      (groups_ ? groups_->begin * operand.along : 0) + region_.columns.begin * operand.inner;
  return {{static_cast<char*>(operand.data) + first * element_size,
           groups_ ? operand.along : operand.outer, 0, operand.inner},
          groups_ ? groups_->size : box_.slabs,
          1,
          element_size};
}

Stager::Part Stager::slices_of(int position) const {
  return slices_of(view_.per_slice[position], size_of(accumulation_type(view_.input_type)));
}

BoxOperand Stager::place(const Operand& operand, const Part& part, Buffer& buffer, bool is_read) {
  if (operand.data == nullptr) return {};
  const BoxSide& side = part.side;
  const bool contiguous = box_.columns > 1 ? side.column == 1 : part.rows == 1 || side.row == 1;
  if (contiguous && side.order.data == nullptr) return {side.data, side.slab, side.row};
  const size_t needed =
      ceil_div(part.slabs * part.rows * box_.columns * part.element_size, sizeof(double));
  if (buffer.size() < needed) buffer.resize(needed);
  if (is_read) copy(part, buffer, true);
  return {buffer.data(), part.rows * box_.columns, box_.columns};
}

void Stager::copy(const Part& part, Buffer& buffer, bool inwards) const {
  const BoxSide inside{reinterpret_cast<char*>(buffer.data()), part.rows * box_.columns,
                       box_.columns, 1};
  copy_box(inwards ? part.side : inside, inwards ? inside : part.side, part.slabs, part.rows,
           box_.columns, part.element_size);
}

// Label positions are stored as floats, which is exact for the few rows of a box.
template <class A>
void Stager::resolve_labels() {
  const Labels& labels = view_.labels;
  const BoxSide side = slices_of(labels.of, sizeof(int64_t)).side;
  const int64_t count = box_.slabs * box_.columns, first = labels.first + region_.rows.begin;
  labels_.resize(2 * count);
  A *positions = reinterpret_cast<A*>(labels_.data()), *own_weights = positions + count;
  const auto *weights = static_cast<const A*>(labels.weights),
             *weight_sum = static_cast<const A*>(labels.weight_sum);
  box_.labels = {{positions, box_.columns},
                 {own_weights, box_.columns},
                 weight_sum != nullptr ? weights + first : nullptr,
                 weight_sum != nullptr ? double{*weight_sum} : static_cast<double>(labels.classes)};
  for (int64_t slab = 0; slab < box_.slabs; ++slab) {
    for (int64_t column = 0; column < box_.columns; ++column) {
      const int64_t label =
          reinterpret_cast<const int64_t*>(side.data)[slab * side.slab + column * side.column];
      const bool counts = label != labels.ignored;
      if (counts && !labels.is_class(label)) throw BadLabel(std::to_string(label));
      const uint64_t row = static_cast<uint64_t>(label) - first;
      *positions++ = !counts ? BoxLabels::kIgnored
                     : row < static_cast<uint64_t>(box_.rows)
                         ? static_cast<A>(static_cast<int>(row))
                         : BoxLabels::kElsewhere;
      *own_weights++ = !counts ? 0 : weights != nullptr ? weights[label] : 1;
    }
  }
}

}  // namespace gradops::cpu
