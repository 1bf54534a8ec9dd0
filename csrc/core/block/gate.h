// activation(gate) * up, and its gradients.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/common.h"

namespace gradops {

// Exported programs hold these as numbers.
enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh };

// Each input is `rows` contiguous runs of `width` elements, and each result is contiguous.
struct GateView {
  struct Input {
    const void* data = nullptr;
    int64_t pitch = 0;
  };

  Dtype type{};
  Activation activation{};
  int64_t rows = 0, width = 0;
  Input gate, up;
  Input grad;                 // null in the forward pass
  void* result = nullptr;     // with `grad`, the gradient of `gate`
  void* up_result = nullptr;  // with `grad`, the gradient of `up`
};

// Every activation is x times a function that rises from 0 to 1.
template <class M, Activation kActivation>
struct Activated {
  using V = typename M::Value;
  using A = typename M::Scalar;

  V value, slope;

  GRADOPS_INLINE explicit Activated(V x) {
    V share, rise;
    if constexpr (kActivation == Activation::kGelu) {
      share = normal_distribution(x);
      rise = M::exp(x * x * A(-0.5)) * A(0.39894228040143267794);
    } else {
      constexpr bool kIsCubic = kActivation == Activation::kGeluTanh;
      constexpr A kLinear = 1.59576912160573071176, kCubic = kLinear * A(0.044715);
      share = M::inverse_of_normal(M::exp(kIsCubic ? (x * x * -kCubic - kLinear) * x : -x) + 1);
      rise = share * (1 - share);
      if constexpr (kIsCubic) rise *= x * x * (3 * kCubic) + kLinear;
    }
    value = x * share;
    slope = share + x * rise;
  }

 private:
  static GRADOPS_INLINE V normal_distribution(V x) {
    V z = x * A(-0.70710678118654752440);
    if constexpr (std::is_same_v<V, A>) {
      return std::erfc(z) / 2;
    } else if constexpr (sizeof(A) == 8) {
      for (int i = 0; i < M::kLanes; ++i) z[i] = std::erfc(z[i]);
      return z / 2;
    } else {
      // The Chebyshev fit of erfc in Numerical Recipes (Press et al.), good to 1.2e-7 of its value.
      constexpr A kTerms[] = {0.17087277,  -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                              -0.18628806, 0.09678418,  0.37409196, 1.00002368,  -1.26551223};
      const V t = 1 / ((z < 0 ? -z : z) * A(0.5) + 1);
      V series{};
      for (const A term : kTerms) series = series * t + term;
      const V tail = t * M::exp(series - z * z) * A(0.5);
      return z < 0 ? 1 - tail : tail;
    }
  }
};

// Calls `visit` with the activation as an integral constant.
template <class Visitor>
auto with_activation(Activation activation, Visitor&& visit) {
  switch (activation) {
    case Activation::kSilu:
      return visit(std::integral_constant<Activation, Activation::kSilu>{});
    case Activation::kGelu:
      return visit(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh:
      return visit(std::integral_constant<Activation, Activation::kGeluTanh>{});
  }
  __builtin_unreachable();
}

namespace cpu {
void run(const GateView& view);
}  // namespace cpu

namespace cuda {
class Context;
void run(const GateView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
