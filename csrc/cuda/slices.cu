#include "cuda/engines.h"

namespace gradops::cuda {

template <class T>
void run_slices(const SliceView& view, Context& context);

void run(const SliceView& view, Context& context) {
  const bool widens = size_of(view.input_type) < size_of(view.result_type);
  with_dtype(widens ? view.input_type : view.result_type,
             [&](auto element) { run_slices<decltype(element)>(view, context); });
}

}  // namespace gradops::cuda
