// The threads that hold one head of one task of the attention kernels, and how they reach it.
#pragma once

#include "core/pattern/attention.h"
#include "cuda/pattern/task_team.cuh"

namespace gradops::cuda {

// Each lane of a team holds kPackCount packs of kPackElements neighbouring features. Packs of one
// element take any alignment, and that layout alone has 64-bit indices and strides.
//
// A team has kLeast lanes if kExactly, and otherwise as many more as the width needs.
template <class T, int kPackElements, int kPackCount, int kLeast, bool kExactly = false>
struct HeadLayout {
  using Element = T;
  static constexpr int kPack = kPackElements, kPacks = kPackCount, kFeatures = kPack * kPacks;
  static constexpr int kLeastLanes = kLeast, kLanes = kExactly ? kLeast : 0;
  static constexpr bool kGeneral = kPack == 1;
  // Whether four lanes hold what tensor cores take for a row of a matrix.
  static constexpr bool kQuads = sizeof(T) == 2 && kFeatures == 8 && kLeastLanes >= 4;
  using Index = std::conditional_t<kGeneral, uint64_t, uint32_t>;
};

// A HeadOperand with its strides in bytes.
struct ByteOperand {
  char* data = nullptr;
  uint64_t batch = 0, index = 0, head = 0;
  int width = 0;
  bool wide = false;

  __device__ __forceinline__ bool exists() const { return data != nullptr; }
};

struct ByteOperands {
  ByteOperand row, col, value, bias, edge_key, edge_value, att, scale;
};

// The arguments of every attention kernel. A pass by rows walks the heads of `row`, and a pass by
// columns those of `col`.
struct AttentionLaunch : TaskLaunch {
  int64_t heads = 0;
  uint32_t group = 1;
  double scale = 1, negative_slope = 0;
  // Copies in float, because converting a double is slow.
  float narrow_scale = 1, narrow_negative_slope = 0, narrow_kept_gain = 1;
  Dropout dropout;
  ByteOperands in, grads;
  ByteOperand out, scores, out_grad, weights_grad;
  // What the backward pass by rows leaves for the pass by columns. `dots` is by entry, for calls
  // with an `edge_key` or `edge_value`.
  ByteOperand row_terms, dots;
  // If given, and both are at most `most_strip_cells`, the strip kernels do the work instead.
  const uint64_t* strip_cells[2] = {};
  uint64_t most_strip_cells = 0;

  __device__ __forceinline__ bool is_idle() const {
    if (strip_cells[0] == nullptr) return false;
    return max(*strip_cells[0], *strip_cells[1]) <= most_strip_cells;
  }
};

// What the pass by columns needs of a row besides its features, in one load.
template <class A>
struct alignas(4 * sizeof(A)) RowTerms {
  A max, inverse_sum;
  A mean;   // of the weights' gradients, weighted by the weights
  A score;  // the row's operand, if that has no features
};

// Only bfloat16 has strips.
template <class Layout>
using AttentionTaskTeam = TaskTeam<typename Layout::Index, AttentionLaunch, Layout::kLanes,
                                   std::is_same_v<typename Layout::Element, BFloat16>>;

template <class Layout>
class AttentionTeam : public AttentionTaskTeam<Layout> {
  using Base = AttentionTaskTeam<Layout>;
  using T = typename Layout::Element;
  using A = Acc<T>;
  using Index = typename Layout::Index;
  static constexpr int N = Layout::kPack, E = Layout::kFeatures;

 public:
  using Base::batch, Base::exists, Base::head, Base::lane, Base::lanes, Base::launch, Base::line;

  // This lane's features, as they are stored.
  struct Packed {
    Pack<T, N> packs[Layout::kPacks];
    __device__ __forceinline__ A operator[](int i) const { return packs[i / N].get(i % N); }
  };

  // One head of an operand, at this lane's first feature.
  struct Reach {
    char* base;
    const ByteOperand& operand;

    __device__ __forceinline__ char* at(Index index) const {
      return advanced(base, index, static_cast<Index>(operand.index));
    }
  };

  __device__ __forceinline__ explicit AttentionTeam(const AttentionLaunch& launch,
                                                    unsigned thread = threadIdx.x)
      : Base(launch, thread) {}

  // A copy of this team, worked out anew, so that the walk need not keep the team in registers.
  __device__ __forceinline__ AttentionTeam again() const {
    unsigned thread = threadIdx.x;
    forget(thread);
    return AttentionTeam(launch, thread);
  }

  __device__ __forceinline__ Reach scalars(const ByteOperand& operand, Index of_head) const {
    return {pinned(start(operand, of_head)), operand};
  }
  __device__ __forceinline__ Reach features(const ByteOperand& operand, Index of_head,
                                            int element_size = sizeof(T)) const {
    return {pinned(start(operand, of_head) + column(0) * element_size), operand};
  }

  // Leaves `to` as it is where not `wanted`, and past the operand's width. kOnce: no other task
  // reads these features, so they need not stay in the cache.
  template <bool kOnce = false>
  __device__ __forceinline__ void load(Packed& to, const Reach& reach, Index index,
                                       bool wanted) const {
    using Raw = Access<sizeof(T) * N>;
    const T* first = reinterpret_cast<const T*>(reach.at(index));
    GRADOPS_EACH(k, Layout::kPacks) {
      const auto* address = reinterpret_cast<const Raw*>(first + offset(k));
      if (wanted & is_within(k, reach.operand))
        to.packs[k] = bit_cast<Pack<T, N>>(kOnce ? __ldcs(address) : __ldg(address));
    }
  }

  __device__ __forceinline__ Packed load_own(const ByteOperand& operand) const {
    Packed packed = {};
    load<true>(packed, features(operand, head), line, exists);
    return packed;
  }

  __device__ __forceinline__ Packed load_att() const {
    Packed packed = {};
    load(packed, features(launch.in.att, head), 0, exists);
    return packed;
  }

  __device__ __forceinline__ A load_own_scalar(const ByteOperand& operand) const {
    return exists ? widen(*own_scalar<const T>(operand)) : 0;
  }

  template <class S>
  __device__ __forceinline__ S* own_scalar(const ByteOperand& operand) const {
    return reinterpret_cast<S*>(scalars(operand, head).at(line));
  }

  __device__ __forceinline__ void store(const Reach& reach, Index index, const A* values) const {
    using Raw = Access<sizeof(T) * N>;
    T* first = reinterpret_cast<T*>(reach.at(index));
    GRADOPS_EACH(k, Layout::kPacks) {
      A pack[N];
      GRADOPS_EACH(i, N) pack[i] = values[k * N + i];
      if (!is_within(k, reach.operand)) continue;
      const Raw raw = bit_cast<Raw>(Pack<T, N>::from(pack));
      __stcs(reinterpret_cast<Raw*>(first + offset(k)), raw);
    }
  }

  __device__ __forceinline__ void store_wide(const ByteOperand& operand, Index index,
                                             const A* values) const {
    constexpr int M = N < kPackSize<A> ? N : kPackSize<A>;
    A* first = reinterpret_cast<A*>(features(operand, head, sizeof(A)).at(index));
    GRADOPS_EACH(k, Layout::kPacks) {
      if (!is_within(k, operand)) continue;
      GRADOPS_EACH(part, N / M) {
        Pack<A, M> pack;
        GRADOPS_EACH(i, M) pack.set(i, values[k * N + part * M + i]);
        store_global_pack(first + offset(k) + part * M, pack);
      }
    }
  }

  // Leaves the same bits in every lane. All of `members` must call it together.
  template <int kSummedLanes = 1, int kCount>
  __device__ __forceinline__ void sum(A (&values)[kCount], unsigned members = kFullWarp) const {
    GRADOPS_EACH(level, 5) {
      if (1 << level < kSummedLanes) continue;
      if (1 << level >= Layout::kLeastLanes && lanes <= 1 << level) return;
      GRADOPS_EACH(i, kCount)
      values[i] = add_rounded(values[i], __shfl_xor_sync(members, values[i], 1 << level));
    }
  }

  // The team's dot products of own[kWhich] with each of `others`. The whole warp must call it.
  //
  // Each quad of lanes is a row of one matrix and a column of another, so the quad's dot product
  // lies on the diagonal of their product. The first matrix has enough rows for both operands in
  // `own`.
  template <int kWhich, int kCount>
  __device__ __forceinline__ void dots_in_quads(const Packed (&own)[2],
                                                const Packed (&others)[kCount],
                                                A (&dots)[kCount]) const {
    const auto upper = bit_cast<uint4>(own[0]), lower = bit_cast<uint4>(own[1]);
    const int quad = lane_index() / 4;
    GRADOPS_EACH(u, kCount) {
      const auto other = bit_cast<uint4>(others[u]);
      float product[4] = {};
      multiply_matrices<T>(product, {upper.x, lower.x, upper.y, lower.y}, {other.x, other.y});
      multiply_matrices<T>(product, {upper.z, lower.z, upper.w, lower.w}, {other.z, other.w});
      dots[u] =
          __shfl_sync(kFullWarp, quad % 2 == 0 ? product[2 * kWhich] : product[2 * kWhich + 1],
                      4 * quad + quad / 2);
    }
    sum<4>(dots);
  }

  __device__ __forceinline__ A scale(Index of_head) const {
    if (launch.in.scale.exists() & exists)
      return *reinterpret_cast<const A*>(scalars(launch.in.scale, of_head).base);
    return sizeof(A) == 8 ? launch.scale : launch.narrow_scale;
  }
  __device__ __forceinline__ A negative_slope() const {
    return sizeof(A) == 8 ? launch.negative_slope : launch.narrow_negative_slope;
  }

 private:
  // With a constant number of lanes, the packs of a team's access can be neighbours at no cost.
  static constexpr int kLaneStep = Layout::kLanes > 0 ? N : E,
                       kPackStep = Layout::kLanes > 0 ? Layout::kLanes * N : N;
  __device__ __forceinline__ char* start(const ByteOperand& operand, Index of_head) const {
    return advanced(operand.data + batch * operand.batch, of_head,
                    static_cast<Index>(operand.head));
  }
  __device__ __forceinline__ bool is_within(int k, const ByteOperand& operand) const {
    return column(k) < operand.width;
  }
  static __device__ __forceinline__ int offset(int k) { return k * kPackStep; }
  __device__ __forceinline__ int column(int k) const { return lane * kLaneStep + offset(k); }
};

}  // namespace gradops::cuda
