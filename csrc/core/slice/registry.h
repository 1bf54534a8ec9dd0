// The list of formulas. Their enum, their dispatch and their run-time traits all follow from it.
#pragma once

#include <stdexcept>

#include "core/slice/divergence_formulas.h"
#include "core/slice/group_formulas.h"
#include "core/slice/token_formulas.h"

namespace gradops {

// The kernels that a formula is compiled into. Each costs build time.
enum FormulaUse : uint8_t {
  kOnSlices = 1,
  kOnSegments = 2,
  kWidening = 4,   // CUDA slices, from 16-bit inputs to a float32 result
  kNarrowing = 8,  // CUDA slices, from float32 inputs to a 16-bit result
  kOnGroups = 16,  // segments, with operands that have one value for each group
  kOnTiles = 32,   // as kOnGroups, but on CUDA alone
};

// clang-format off
#define GRADOPS_FORMULAS(X)                                       \
  X(Softmax,              kOnSlices | kOnSegments | kWidening)    \
  X(LogSoftmax,           kOnSlices | kOnSegments | kWidening)    \
  X(SoftmaxGrad,          kOnSlices | kOnSegments | kNarrowing)   \
  X(LogSoftmaxGrad,       kOnSlices | kOnSegments | kNarrowing)   \
  X(SafeLogSoftmaxGrad,   kOnSlices | kOnSegments | kNarrowing)   \
  X(Normalize,            kOnSlices)                              \
  X(NormGrad,             kOnSlices)                              \
  X(SpreadSum,            kOnSegments)                            \
  X(LogSumExp,            kOnSlices | kOnGroups)                  \
  X(LogSumExpGrad,        kOnSlices | kOnGroups)                  \
  X(GroupSum,             kOnTiles)                               \
  X(GroupExtreme,         kOnTiles)                               \
  X(GroupShare,           kOnTiles)                               \
  X(CrossEntropy,         kOnSlices)                              \
  X(SmoothedCrossEntropy, kOnSlices)                              \
  X(CrossEntropyGrad,     kOnSlices)                              \
  X(TokenScores,          kOnSlices)                              \
  X(CappedScores,         kOnSlices)                              \
  X(SmoothedScores,       kOnSlices)                              \
  X(CappedSmoothedScores, kOnSlices)                              \
  X(TokenScoresGrad,      kOnSlices)                              \
  X(CappedScoresGrad,     kOnSlices)                              \
  X(KullbackLeibler,      kOnSlices)                              \
  X(JensenShannon,        kOnSlices)                              \
  X(DivergenceGrad,       kOnSlices)
// clang-format on

enum class Formula : uint8_t {
#define GRADOPS_ENUMERATOR(Name, uses) k##Name,
  GRADOPS_FORMULAS(GRADOPS_ENUMERATOR)
#undef GRADOPS_ENUMERATOR
};

// Calls `visit` with a value of the functor that `formula` names, over the arithmetic `M`.
template <FormulaUse kUse, class M, class Visitor>
auto with_formula(Formula formula, Visitor&& visit) {
  switch (formula) {
#define GRADOPS_CASE(Name, uses)                                 \
  case Formula::k##Name:                                         \
    if constexpr (((uses) & kUse) != 0) return visit(Name<M>{}); \
    break;
    GRADOPS_FORMULAS(GRADOPS_CASE)
#undef GRADOPS_CASE
  }
  throw std::logic_error("torch_gradops: the formula is not registered for this engine and dtype");
}

// What a formula declares, for code that is compiled once for all formulas.
struct FormulaTraits {
  int inputs, per_slice, read_per_slice, side_sums;
  bool reduces, maps, labelled;

  constexpr bool is_one_way() const { return !reduces || !maps; }

  template <template <class> class Functor>
  static constexpr FormulaTraits of() {
    using F = Functor<AnyMath>;
    return {F::kInputs,  F::kPerSlice, F::kReadPerSlice, F::kSideSums,
            F::kReduces, F::kMaps,     F::kLabelled};
  }

 private:
  struct AnyMath {
    using Scalar = float;
    using Value = float;
    static Value splat(Scalar);
  };
};

inline FormulaTraits traits_of(Formula formula) {
#define GRADOPS_TRAITS(Name, uses) FormulaTraits::of<Name>(),
  static constexpr FormulaTraits kTraits[] = {GRADOPS_FORMULAS(GRADOPS_TRAITS)};
#undef GRADOPS_TRAITS
  return kTraits[static_cast<int>(formula)];
}

#define GRADOPS_CHECK(Name, uses)                                                        \
  static_assert(((uses) & kOnSegments) == 0 || FormulaTraits::of<Name>().per_slice == 0, \
                "per-slice operands need kOnGroups");
GRADOPS_FORMULAS(GRADOPS_CHECK)
#undef GRADOPS_CHECK

}  // namespace gradops
