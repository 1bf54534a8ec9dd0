// Compiled once for each instruction set, with GRADOPS_ISA as its name.
#ifndef GRADOPS_ISA
#define GRADOPS_ISA baseline
#endif

#include "cpu/pattern/message_kernels.h"

namespace gradops::cpu::GRADOPS_ISA {

MessagePasses for_messages(Dtype type, Reduction reduction) {
  return with_dtype(type, [&](auto element) {
    using T = decltype(element);
    return with_reduction<MessageMath<T>>(reduction, [](auto state) {
      using Kernels = MessageKernels<T, decltype(state)>;
      return MessagePasses{Kernels::forward(), Kernels::backward()};
    });
  });
}

}  // namespace gradops::cpu::GRADOPS_ISA
