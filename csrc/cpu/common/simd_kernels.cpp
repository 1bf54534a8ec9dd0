// Compiled once for each instruction set, with GRADOPS_ISA as its name.
#ifndef GRADOPS_ISA
#define GRADOPS_ISA baseline
#endif

#include "core/slice/registry.h"
#include "cpu/mv/matrices.h"
#include "cpu/segment/table_kernels.h"
#include "cpu/slice/boxes.h"
#include "cpu/slice/one_way.h"

#define GRADOPS_QUOTE(name) #name
#define GRADOPS_NAME(name) GRADOPS_QUOTE(name)

namespace gradops::cpu::GRADOPS_ISA {
namespace {

template <class F, class T, bool kGrouped>
FormulaKernels kernels_of() {
  if constexpr (!F::kReduces) {
    using K = OneWayKernels<F, T>;
    return {K::whole, K::grouped, nullptr, nullptr, nullptr};
  } else if constexpr (!F::kMaps) {
    using K = OneWayKernels<F, T>;
    return {K::whole, K::grouped, K::reduce, PartialSets<F>::merge, K::conclude};
  } else {
    using K = BoxKernels<F, T>;
    FormulaKernels kernels{K::whole, nullptr, K::reduce, PartialSets<F>::merge, K::map};
    if constexpr (kGrouped) kernels.grouped = K::grouped;
    return kernels;
  }
}

template <FormulaUse kUse>
FormulaKernels for_use(Formula formula, Dtype type) {
  return with_dtype(type, [&](auto element) {
    using T = decltype(element);
    return with_formula<kUse, Math<Acc<T>>>(
        formula, [](auto chosen) { return kernels_of<decltype(chosen), T, kUse != kOnSlices>(); });
  });
}

TableKernels for_table(Formula formula, Dtype type) {
  return with_dtype(type, [&](auto element) {
    using T = std::conditional_t<sizeof(element) == 8, float, decltype(element)>;
    return with_formula<kOnSegments, Math<float>>(
        formula, [](auto chosen) { return TableSteps<decltype(chosen), T>::kernels(); });
  });
}

template <class K>
constexpr MatrixKernels kMatrixKernels{K::sum_down, K::sum_across, K::finish};

MatrixKernels for_matrices(Dtype type, bool complex) {
  return with_dtype(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) > 2) {
      if (complex) return kMatrixKernels<MatrixVector<T, 2>>;
    }
    return kMatrixKernels<MatrixVector<T, 1>>;
  });
}

}  // namespace

// In cpu/pattern/simd_patterns.cpp and simd_messages.cpp.
PatternKernels for_patterns(Dtype type, Score score);
MessagePasses for_messages(Dtype type, Reduction reduction);
// In cpu/block/simd_blocks.cpp.
BlockKernels for_blocks(Dtype type);

const InstructionSet kKernels{GRADOPS_NAME(GRADOPS_ISA),
                              for_use<kOnSlices>,
                              for_use<FormulaUse(kOnSegments | kOnGroups)>,
                              for_table,
                              for_matrices,
                              for_patterns,
                              for_messages,
                              for_blocks};

}  // namespace gradops::cpu::GRADOPS_ISA
