// What the CPU engines take from PyTorch: its threads and its choice of instruction set.
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <atomic>
#include <exception>

#include "cpu/common/engines.h"
#include "cpu/common/kernels.h"
#include "cpu/common/threads.h"

#ifdef __linux__
// The calls that GCC emits for `#pragma omp parallel`, which reach PyTorch's own threads. Clang
// would compile at::parallel_for for another OpenMP runtime, where every thread gets number 0.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}
#endif

namespace gradops::cpu {

int count_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(int64_t tasks, int64_t task_elements,
                  const std::function<void(int64_t, int64_t)>& body) {
  if (tasks <= 0) return;
#ifdef __linux__
  constexpr int64_t kElementsWorthAThread = 16384;
  const int64_t most_threads =
      ceil_div(tasks, ceil_div(kElementsWorthAThread, larger(task_elements, 1)));
  if (const int threads = most_threads > 1 ? count_threads() : 1; threads > 1) {
    std::atomic<bool> failed = false;
    std::exception_ptr failure;
    auto work = [&] {
      const int64_t share = ceil_div(tasks, smaller(omp_get_num_threads(), most_threads));
      const int64_t begin = omp_get_thread_num() * share;
      try {
        if (begin < tasks) body(begin, smaller(begin + share, tasks));
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    };
    // A team of another size than PyTorch's would start and stop threads at every call.
    GOMP_parallel([](void* own) { (*static_cast<decltype(work)*>(own))(); }, &work, threads, 0);
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  body(0, tasks);
}

const InstructionSet& best_kernels() {
#ifdef GRADOPS_X86_KERNELS
  static const std::string capability = at::get_cpu_capability();
  static const InstructionSet& best = capability == "AVX512" ? avx512::kKernels
                                      : capability == "AVX2" ? avx2::kKernels
                                                             : baseline::kKernels;
  return best;
#else
  return baseline::kKernels;
#endif
}

const char* instruction_set() { return best_kernels().name; }

}  // namespace gradops::cpu
