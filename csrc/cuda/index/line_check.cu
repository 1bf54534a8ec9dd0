// One read of a pattern's offsets and partners, 16 bytes at a time.
#include "core/index/line_check.h"
#include "cuda/common/device.cuh"

namespace gradops::cuda {
namespace {

constexpr int kCheckThreads = 256;
constexpr int kPacksInFlight = 4;
constexpr int kCheckBlocksPerMultiprocessor = 8;

// As unsigned numbers, negative indices are larger than any bound that fits their type.
template <class Unsigned>
__global__ void __launch_bounds__(kCheckThreads)
    check_lines_kernel(const __grid_constant__ Lines lines) {
  constexpr int kPerPack = 16 / sizeof(Unsigned);
  struct alignas(16) Pack {
    Unsigned of[kPerPack];
  };
  const int64_t thread = int64_t{blockIdx.x} * kCheckThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kCheckThreads, packs = lines.entries / kPerPack;
  const auto* partners = static_cast<const Unsigned*>(lines.partners.data);
  const auto bound = static_cast<Unsigned>(
      smaller(lines.partner_count, sizeof(Unsigned) == 4 ? int64_t{1} << 31 : INT64_MAX));

  bool inside = true;
  for (int64_t first = thread; first < packs; first += kPacksInFlight * threads) {
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      const Pack pack =
          reinterpret_cast<const Pack*>(partners)[smaller(first + k * threads, packs - 1)];
#pragma unroll
      for (int i = 0; i < kPerPack; ++i) inside &= pack.of[i] < bound;
    }
  }
  if (const int64_t entry = packs * kPerPack + thread; entry < lines.entries)
    inside &= partners[entry] < bound;

  bool rises = true;
  for (int64_t line = thread; line < lines.count; line += threads) {
    rises &= offsets_are_valid(line, lines.count, lines.offsets[line], lines.offsets[line + 1],
                               lines.entries);
  }
  GRADOPS_DEVICE_ASSERT(rises, "offsets must rise from 0 to the number of entries");
  GRADOPS_DEVICE_ASSERT(inside, "index out of range");
}

}  // namespace

void run(const LineCheckView& view, Context& context) {
  const Lines& lines = view.lines;
  const int64_t threads = larger(lines.count, lines.entries / (4 * kPacksInFlight));
  const int64_t blocks = smaller(ceil_div(threads, kCheckThreads),
                                 kCheckBlocksPerMultiprocessor * context.multiprocessors);
  launch(lines.partners.wide ? check_lines_kernel<uint64_t> : check_lines_kernel<uint32_t>,
         {blocks, kCheckThreads}, context, lines);
}

}  // namespace gradops::cuda
