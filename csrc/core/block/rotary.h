// x * cos + rotate(x) * sin, and the adjoint of that map.
#pragma once

#include "core/common.h"

namespace gradops {

// Rows of `width` contiguous channels, of which the first `turned` form pairs. The rows have three
// dims, and the last of those runs fastest.
struct RotaryView {
  static constexpr int kDims = 3;
  struct Rows {
    void* data = nullptr;
    int64_t strides[kDims] = {};
  };
  struct Place {
    int64_t at[kDims];

    template <class T>
    GRADOPS_INLINE T* in(const Rows& rows) const {
      return static_cast<T*>(rows.data) +
             (at[0] * rows.strides[0] + at[1] * rows.strides[1] + at[2] * rows.strides[2]);
    }
  };

  Dtype type{};
  bool has_wide_angles = false;  // `cos` and `sin` are in the accumulation type
  bool interleaved = false, adjoint = false;
  int64_t sizes[kDims] = {1, 1, 1};
  int64_t width = 0, turned = 0;
  Rows x, cos, sin, result;

  GRADOPS_INLINE int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }
  GRADOPS_INLINE Place place_of(uint64_t row) const {
    const uint64_t outer = row / sizes[2], first = outer / sizes[1];
    return {{static_cast<int64_t>(first), static_cast<int64_t>(outer - first * sizes[1]),
             static_cast<int64_t>(row - outer * sizes[2])}};
  }
};

template <class V>
struct ChannelPair {
  V first, second;
};

// The two channels of a pair may have different angles.
template <class V>
GRADOPS_INLINE ChannelPair<V> turn(ChannelPair<V> x, ChannelPair<V> cos, ChannelPair<V> sin,
                                   bool adjoint) {
  return {x.first * cos.first + x.second * (adjoint ? sin.second : -sin.first),
          x.second * cos.second + x.first * (adjoint ? -sin.first : sin.second)};
}

namespace cpu {
void run(const RotaryView& view);
}  // namespace cpu

namespace cuda {
class Context;
void run(const RotaryView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
