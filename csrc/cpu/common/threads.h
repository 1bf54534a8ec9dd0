// PyTorch's thread pool, without its headers.
#pragma once

#include <cstdint>
#include <functional>

namespace gradops::cpu {

// How many threads `parallel_for` may use.
int count_threads();

// Calls `body(begin, end)` on disjoint ranges that cover [0, tasks). A task is about
// `task_elements` of work. Rethrows the first exception.
void parallel_for(int64_t tasks, int64_t task_elements,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace gradops::cpu
