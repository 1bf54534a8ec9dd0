// The threads of a warp that work on one head of one piece of sddmm or spmm.
#pragma once

#include "cuda/common/team.cuh"

namespace gradops::cuda {

// A team holds this many of a head's features at a time, and takes a wider head in sections.
constexpr int kSectionWidth = 256;
constexpr int kLaneElements = kSectionWidth / kWarp;

// A team is one or more subteams, which take turns at the entries. The lanes of a subteam share one
// entry's features, in interleaved packs.
//
//   T        the element type
//   N        elements in a pack; above 1, every address and width must be a multiple of it
//   kPacks   packs in a lane: kLaneElements / N, or 1 if N is 1 and a head has a lane per feature
template <class T, int N, int kPacks>
class ProductTeam {
  using A = Acc<T>;

 public:
  using Element = T;
  // The one team that takes any operands. The others save instructions with 32-bit indices.
  static constexpr bool kGeneral = N == 1 && kPacks > 1;
  static constexpr bool kTakesSections = kPacks * N > 1;
  // Holds every partner, entry and stride in bytes.
  using Index = std::conditional_t<kGeneral, uint64_t, uint32_t>;
  // How many entries are loaded before any is used. Wide float64 heads have registers for one.
  static constexpr int kInFlight = sizeof(T) < 8 || kPacks == 1 ? 4 : 1;

  // A lane's share of a section, as it is stored.
  template <class S>
  struct Share {
    Pack<S, N> packs[kPacks];
  };
  struct Sum {
    A of[kPacks][N] = {};
  };

  __device__ __forceinline__ ProductTeam(int lane_bits, int subteam_bits)
      : lanes_(1 << lane_bits),
        subteams_(1 << subteam_bits),
        lane_(threadIdx.x & (lanes_ - 1)),
        subteam_(threadIdx.x >> lane_bits & (subteams_ - 1)) {}

  // Reads 32 bits at a time, because a branch on the array's type would wait for each load. A
  // negative index comes out too large to be in range.
  static __device__ __forceinline__ Index index_at(IndexArray array, Index i, bool exists) {
    const auto* words = reinterpret_cast<const uint32_t*>(static_cast<const char*>(array.data) +
                                                          uint64_t{i} * (array.wide ? 8U : 4U));
    const uint32_t low = exists ? words[0] : 0, high = exists & array.wide ? words[1] : 0;
    if constexpr (kGeneral)
      return array.wide ? uint64_t{high} << 32 | low : int64_t{static_cast<int32_t>(low)};
    return high == 0 ? low : ~0U;
  }

  __device__ __forceinline__ int subteam() const { return subteam_; }
  __device__ __forceinline__ int subteams() const { return subteams_; }
  __device__ __forceinline__ bool leads_subteam() const { return lane_ == 0; }
  __device__ __forceinline__ void sync_subteam() const {
    __syncwarp(kFullWarp >> (kWarp - lanes_) << (lane_index() - lane_));
  }

  // Zeros past `width`, and throughout unless `exists`.
  template <class S>
  __device__ __forceinline__ Share<S> load(const S* address, int width, bool exists) const {
    Share<S> share = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (exists & (feature(k) < width)) share.packs[k] = load_pack<N>(address + feature(k));
    }
    return share;
  }

  // The whole warp must call this. Every lane of a subteam gets the result.
  __device__ __forceinline__ A dot(const Share<T>& a, const Share<T>& b) const {
    A sum = 0;
    for_each([&](int k, int i) { sum = fma(a.packs[k].get(i), b.packs[k].get(i), sum); });
#pragma unroll 1
    for (int distance = lanes_ >> 1; distance > 0; distance >>= 1)
      sum = add_rounded(sum, __shfl_xor_sync(kFullWarp, sum, distance));
    return sum;
  }
  template <class S>
  __device__ __forceinline__ void add(Sum& sum, A weight, const Share<S>& x) const {
    for_each([&](int k, int i) { sum.of[k][i] += weight * x.packs[k].get(i); });
  }
  // The whole warp must call this.
  __device__ __forceinline__ void add_subteams(Sum& sum) const {
#pragma unroll 1
    for (int distance = lanes_; distance < lanes_ * subteams_; distance *= 2) {
      for_each([&](int k, int i) {
        sum.of[k][i] += __shfl_xor_sync(kFullWarp, sum.of[k][i], distance);
      });
    }
  }

  __device__ __forceinline__ void store(T* address, const Sum& sum, int width) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (feature(k) < width) store_global_pack(address + feature(k), Pack<T, N>::from(sum.of[k]));
    }
  }
  // One element at a time, and not rounded.
  __device__ __forceinline__ void store_partial(A* address, const Sum& sum, int width) const {
    for_each([&](int k, int i) {
      if (feature(k) + i < width) address[feature(k) + i] = sum.of[k][i];
    });
  }

 private:
  // The first feature of the lane's k-th pack.
  __device__ __forceinline__ int feature(int k) const { return (k * lanes_ + lane_) * N; }

  template <class Visitor>
  static __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(k, i);
    }
  }

  int lanes_, subteams_, lane_, subteam_;
};

}  // namespace gradops::cuda
