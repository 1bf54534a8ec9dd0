// Finds where groups begin among sorted keys, and checks the keys on the way.
#pragma once

#include "cuda/common/device.cuh"

namespace gradops::cuda {

// Bit k says that the key at `place(k, 0)` is above the one before it, which is at `place(k, 1)`.
template <class Index, int kCount, class Place>
__device__ __forceinline__ unsigned starts_among_keys(const KeyGroups& groups, Place place) {
  unsigned starts = 0;
  bool valid = true;
  for (int d = 0; d < groups.dims; ++d) {
    const Index* keys = static_cast<const Index*>(groups.keys.data) + d * groups.dim_stride;
    Index key[kCount], previous[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      key[k] = keys[place(k, 0)];
      previous[k] = keys[place(k, 1)];
    }
    const uint64_t extent = groups.extent[d];
    unsigned rises = 0, falls = 0;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      valid &= static_cast<uint64_t>(key[k]) < extent;
      if (previous[k] < key[k]) rises |= 1U << k;
      if (previous[k] > key[k]) falls |= 1U << k;
    }
    valid &= (falls & ~starts) == 0;
    starts |= rises;
  }
  GRADOPS_DEVICE_ASSERT(valid, "indices must be in range and, if marked coalesced, sorted");
  return starts;
}

}  // namespace gradops::cuda
