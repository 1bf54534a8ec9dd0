// The CPU driver of mv_grad. The matrix is cut into boxes, each with partial sums of its own.
#include <memory>

#include "cpu/common/engines.h"
#include "cpu/common/staging.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// Sums stay in L1 while a box's rows go by, and are few beside the rows they stand for.
constexpr int64_t kBoxColumns = 4096, kBoxRows = 256;

class MatrixVectorGrad {
 public:
  explicit MatrixVectorGrad(const MatrixVectorView& view)
      : view_(view),
        kernels_(best_kernels().for_matrices(view.type, view.complex)),
        parts_(view.complex ? 2 : 1),
        element_bytes_(parts_ * size_of(view.type)),
        sum_bytes_(parts_ * size_of(accumulation_type(view.type))),
        grad_(contiguous(view.grad.data, 1, 0, view.rows, view.grad.stride, grad_buffer_)),
        vec_(contiguous(view.vec.data, 1, 0, view.columns, view.vec.stride, vec_buffer_)) {}

  void run() {
    const bool across = view_.column_major(), sums = view_.grad_vec != nullptr;
    const int64_t sets = ceil_div(view_.rows, across ? kBoxColumns : kBoxRows);
    if (sums) sums_.reset(new char[sets * view_.columns * sum_bytes_]);
    if (view_.grad_mat != nullptr || !across) sum_down(sums && !across);
    if (!sums) return;
    if (across) sum_across();
    parallel_for(view_.columns, sets, [&](int64_t begin, int64_t end) {
      kernels_.finish(sums_at(0, begin), sets, view_.columns * parts_, (end - begin) * parts_,
                      static_cast<char*>(view_.grad_vec) + begin * element_bytes_);
    });
  }

 private:
  // The [rows, columns] box at `data`, copied to `buffer` unless its column stride is 1.
  const char* contiguous(const void* data, int64_t rows, int64_t row_stride, int64_t columns,
                         int64_t column_stride, std::vector<char>& buffer) const {
    if (column_stride == 1) return static_cast<const char*>(data);
    buffer.resize(rows * columns * element_bytes_);
    const BoxSide from{const_cast<char*>(static_cast<const char*>(data)), row_stride * parts_,
                       column_stride * parts_, 1};
    copy_box(from, {buffer.data(), columns * parts_, parts_, 1}, rows, columns, parts_,
             size_of(view_.type));
    return buffer.data();
  }

  const char* matrix_at(int64_t row, int64_t column) const {
    return static_cast<const char*>(view_.mat) +
           (row * view_.row_stride + column * view_.column_stride) * element_bytes_;
  }
  char* sums_at(int64_t set, int64_t column) const {
    return sums_.get() + (set * view_.columns + column) * sum_bytes_;
  }

  template <class Visitor>
  static void for_each_box(int64_t height, int64_t width, Visitor visit) {
    const int64_t strips = ceil_div(width, kBoxColumns);
    const int64_t work = smaller(height, kBoxRows) * smaller(width, kBoxColumns);
    parallel_for(ceil_div(height, kBoxRows) * strips, work, [&](int64_t begin, int64_t end) {
      std::vector<char> buffer;
      for (int64_t box = begin; box < end; ++box) {
        visit(piece_of(height, kBoxRows, box / strips), piece_of(width, kBoxColumns, box % strips),
              buffer);
      }
    });
  }

  void sum_down(bool sums) const {
    for_each_box(
        view_.rows, view_.columns, [&](Range rows, Range columns, std::vector<char>& buffer) {
          MatrixBox box;
          box.height = rows.size;
          box.width = columns.size * parts_;
          box.down = grad_ + rows.begin * element_bytes_;
          box.across = vec_ + columns.begin * element_bytes_;
          if (view_.grad_mat != nullptr) {
            box.product = static_cast<char*>(view_.grad_mat) +
                          (rows.begin * view_.columns + columns.begin) * element_bytes_;
            box.product_pitch = view_.columns * parts_;
          }
          if (sums) {
            box.matrix = contiguous(matrix_at(rows.begin, columns.begin), rows.size,
                                    view_.row_stride, columns.size, view_.column_stride, buffer);
            box.pitch = view_.column_stride == 1 ? view_.row_stride * parts_ : box.width;
            box.sums = sums_at(rows.begin / kBoxRows, columns.begin);
          }
          kernels_.sum_down(box);
        });
  }

  // The rows in memory are the matrix's columns.
  void sum_across() const {
    for_each_box(view_.columns, view_.rows, [&](Range columns, Range rows, std::vector<char>&) {
      MatrixBox box;
      box.matrix = matrix_at(rows.begin, columns.begin);
      box.height = columns.size;
      box.width = rows.size * parts_;
      box.pitch = view_.column_stride * parts_;
      box.across = grad_ + rows.begin * element_bytes_;
      box.sums = sums_at(rows.begin / kBoxColumns, columns.begin);
      kernels_.sum_across(box);
    });
  }

  const MatrixVectorView& view_;
  const MatrixKernels kernels_;
  const int64_t parts_, element_bytes_, sum_bytes_;
  std::vector<char> grad_buffer_, vec_buffer_;
  const char *const grad_, *const vec_;
  std::unique_ptr<char[]> sums_;
};

}  // namespace

void run(const MatrixVectorView& view) { MatrixVectorGrad(view).run(); }

}  // namespace gradops::cpu
