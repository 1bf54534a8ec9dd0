// One warp's head of one strip, as matrices for the tensor cores.
//
// Quad q of the warp holds the strip's lines q and q + 8, and of each step the partners q and q
// + 8. A lane holds 8 of every 32 features. Of the 16 × 16 cells of a step, it holds its quad's two
// lines at the partners 2 * rank + {0, 1, 8, 9}, where `rank` is its place in the quad.
#pragma once

#include "core/pattern/strips.h"
#include "cuda/pattern/attention_team.cuh"

namespace gradops::cuda {

struct StripLaunch {
  AttentionLaunch operands;
  StripPlan walked, other;
};

constexpr int kStripThreads = 64;
// [line][partner], of this lane.
using Cells = float[2][4];

template <int kChunks>
class StripWarp {
 public:
  using Features = uint4[2][kChunks];
  using Sums = float[2][kChunks][8];

  // The partners of one step.
  struct Partners {
    StripPartner loaded[2], cells[4];
  };

  __device__ __forceinline__ explicit StripWarp(const StripLaunch& launch)
      : launch_(launch),
        rank(lane_index() % 4),
        quad(lane_index() / 4),
        head_(blockIdx.y),
        strip_(blockIdx.x * (kStripThreads / kWarp) + warp_index()) {}

  __device__ __forceinline__ bool has_work() const {
    return strip_ < launch_.walked.strips && launch_.walked.is_chosen() &&
           launch_.other.is_chosen();
  }

  // Calls `work()`, which returns whether its results are finite. A matrix product multiplies the
  // partners that a line lacks by 0, which would spread their NaN or infinity to that line. So
  // after a result that is not finite, each line is worked out again with its own partners alone.
  template <class Work>
  __device__ __forceinline__ void run(Work work) {
#pragma unroll 1
    for (int line = -1; line < kStripLines; ++line) {
      wanted_lines_ = line < 0 ? (1U << kStripLines) - 1 : 1U << line;
      if (__all_sync(kFullWarp, work()) && line < 0) return;
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_step(Visitor visit) const {
    const StripSpan span = launch_.walked.spans()[strip_];
    const StripPartner* list = launch_.walked.partners() + span.first;
    Partners next;
    const auto fetch = [&](const StripPartner* step) {
      GRADOPS_EACH(half, 2) {
        next.loaded[half] = step[8 * half + quad];
        const uint4 pair = *reinterpret_cast<const uint4*>(step + 8 * half + 2 * rank);
        next.cells[2 * half] = StripPartner{pair.x, pair.y};
        next.cells[2 * half + 1] = StripPartner{pair.z, pair.w};
      }
    };
    if (span.count > 0) fetch(list);
#pragma unroll 1
    for (uint32_t done = kStripStep; done <= span.count; done += kStripStep) {
      const Partners step = next;
      if (done < span.count) fetch(list + done);
      visit(step);
    }
  }

  __device__ __forceinline__ bool has(const Partners& step, int half, int cell) const {
    return (step.cells[cell].lines >> (quad + 8 * half) & 1) != 0;
  }
  __device__ __forceinline__ uint32_t line(int half) const {
    return strip_ * kStripLines + quad + 8 * half;
  }
  __device__ __forceinline__ bool wants(int half) const {
    return line(half) < launch_.operands.lines.count &&
           (wanted_lines_ >> (quad + 8 * half) & 1) != 0;
  }
  __device__ __forceinline__ char* at(const ByteOperand& operand, uint32_t index) const {
    return advanced(operand.data + blockIdx.z * operand.batch + head_ * operand.head, index,
                    static_cast<uint32_t>(operand.index));
  }

  __device__ __forceinline__ void load_own(Features& to, const ByteOperand& from) const {
    GRADOPS_EACH(half, 2)
    load(to[half], from, line(half), line(half) < launch_.operands.lines.count);
  }
  __device__ __forceinline__ void gather(Features& to, const ByteOperand& from,
                                         const Partners& step) const {
    GRADOPS_EACH(half, 2)
    load(to[half], from, step.loaded[half].partner, (step.loaded[half].lines & wanted_lines_) != 0);
  }

  // False if a value is not finite.
  __device__ __forceinline__ bool store(const ByteOperand& to, int half,
                                        const float (&values)[kChunks][8]) const {
    bool finite = true;
    GRADOPS_EACH(chunk, kChunks) {
      if (!wants(half) || column(chunk) >= to.width) continue;
      GRADOPS_EACH(i, 8) finite &= isfinite(values[chunk][i]);
      store_global_pack(reinterpret_cast<BFloat16*>(at(to, line(half))) + column(chunk),
                        Pack<BFloat16, 8>::from(values[chunk]));
    }
    return finite;
  }

  // No pattern gets strips unless Card::multiplies_bfloat16.
  static __device__ __forceinline__ void multiply(float (&sums)[4], uint4 a, uint2 b) {
    if constexpr (kMultipliesMatrices) {
      multiply_matrices<BFloat16>(sums, a, b);
    } else {
      __trap();
    }
  }

  static __device__ __forceinline__ void dots(Cells& cells, const Features& own,
                                              const Features& gathered) {
    GRADOPS_EACH(half, 2) {
      float sums[4] = {};
      GRADOPS_EACH(chunk, kChunks) {
        const uint4 upper = own[0][chunk], lower = own[1][chunk], other = gathered[half][chunk];
        multiply(sums, {upper.x, lower.x, upper.y, lower.y}, {other.x, other.y});
        multiply(sums, {upper.z, lower.z, upper.w, lower.w}, {other.z, other.w});
      }
      GRADOPS_EACH(i, 4) cells[i / 2][2 * half + i % 2] = sums[i];
    }
  }

  // sums += weights × gathered. Each weight goes in as two bfloat16 numbers, which keep 16 bits of
  // it.
  static __device__ __forceinline__ void add(Sums& sums, const Cells& weights,
                                             const Features& gathered) {
    uint32_t high[4], low[4];
    GRADOPS_EACH(i, 4) {
      const float first = weights[i % 2][i / 2 * 2], second = weights[i % 2][i / 2 * 2 + 1];
      high[i] = narrow_pair(first, second, BFloat16{});
      const Pack<BFloat16, 2> rounded{{high[i]}};
      low[i] = narrow_pair(first - rounded.get(0), second - rounded.get(1), BFloat16{});
    }
    GRADOPS_EACH(chunk, kChunks) {
      const auto first = bit_cast<Pack<BFloat16, 8>>(gathered[0][chunk]),
                 second = bit_cast<Pack<BFloat16, 8>>(gathered[1][chunk]);
      GRADOPS_EACH(word, 4) {
        const uint2 features{transposed(first.words[word]), transposed(second.words[word])};
        float part[4];
        GRADOPS_EACH(i, 4) part[i] = sums[i / 2][chunk][2 * word + i % 2];
        multiply(part, {low[0], low[1], low[2], low[3]}, features);
        multiply(part, {high[0], high[1], high[2], high[3]}, features);
        GRADOPS_EACH(i, 4) sums[i / 2][chunk][2 * word + i % 2] = part[i];
      }
    }
  }

  template <class Op>
  static __device__ __forceinline__ float over_quad(float x, Op op) {
    x = op(x, __shfl_xor_sync(kFullWarp, x, 1));
    return op(x, __shfl_xor_sync(kFullWarp, x, 2));
  }

 private:
  const StripLaunch& launch_;

 public:
  const int rank, quad;

 private:
  __device__ __forceinline__ int column(int chunk) const { return 32 * chunk + 8 * rank; }

  __device__ __forceinline__ void load(uint4 (&to)[kChunks], const ByteOperand& from,
                                       uint32_t index, bool wanted) const {
    const auto* first = reinterpret_cast<const BFloat16*>(at(from, index));
    GRADOPS_EACH(chunk, kChunks) {
      to[chunk] = {};
      if (wanted & (column(chunk) < from.width))
        to[chunk] = __ldg(reinterpret_cast<const uint4*>(first + column(chunk)));
    }
  }

  // Transposes the warp's 8 × 8 matrix of 16-bit elements. CUDA C++ has no call for this.
  static __device__ __forceinline__ uint32_t transposed(uint32_t pair) {
    uint32_t result;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
    return result;
  }

  const uint32_t head_, strip_;
  uint32_t wanted_lines_ = 0;
};

}  // namespace gradops::cuda
