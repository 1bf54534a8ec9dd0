// Shares the rows of a transformer's blocks among threads.
#include <vector>

#include "cpu/block/block_kernels.h"
#include "cpu/common/kernels.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// Zeros in the accumulation type.
class Numbers {
 public:
  Numbers(Dtype type, int64_t count)
      : size_(size_of(accumulation_type(type))), bytes_(count * size_) {}
  void* at(int64_t index) { return bytes_.data() + index * size_; }

 private:
  const int64_t size_;
  std::vector<char> bytes_;
};

NormColumns widened_columns(const BlockKernels& kernels, const NormView& view, Numbers& room) {
  const NormColumns columns{room.at(0), room.at(view.width)};
  kernels.widen_columns(view, columns);
  return columns;
}

}  // namespace

void run(const NormView& view) {
  const BlockKernels kernels = best_kernels().for_blocks(view.type);
  Numbers room(view.type, 2 * view.width);
  const NormColumns columns = widened_columns(kernels, view, room);
  parallel_for(view.rows, view.width,
               [&](int64_t begin, int64_t end) { kernels.norm(view, columns, begin, end); });
}

// Each run of rows has column sums of its own. The runs follow from the sizes alone, so the number
// of threads changes no bit.
void run(const NormGradView& view) {
  constexpr int64_t kLeastRunRows = 32;
  const BlockKernels kernels = best_kernels().for_blocks(view.type);
  Numbers room(view.type, 2 * view.width);
  const NormColumns columns = widened_columns(kernels, view, room);
  const int64_t length = larger(kLeastRunRows, static_cast<int64_t>(std::sqrt(view.rows))),
                runs = ceil_div(view.rows, length), set = view.column_sums() * view.width;
  Numbers sums(view.type, runs * set);
  parallel_for(runs, length * view.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      kernels.norm_grad(view, columns, i * length, smaller((i + 1) * length, view.rows),
                        sums.at(i * set));
  });
  kernels.finish_columns(view, sums.at(0), runs);
}

void run(const GateView& view) {
  constexpr int64_t kPiece = 4096;
  const auto gate = best_kernels().for_blocks(view.type).gate;
  const int64_t elements = view.rows * view.width;
  parallel_for(ceil_div(elements, kPiece), kPiece, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      gate(view, i * kPiece, smaller((i + 1) * kPiece, elements));
  });
}

void run(const RotaryView& view) {
  const auto rotary = best_kernels().for_blocks(view.type).rotary;
  parallel_for(view.rows(), view.width,
               [&](int64_t begin, int64_t end) { rotary(view, begin, end); });
}

}  // namespace gradops::cpu
