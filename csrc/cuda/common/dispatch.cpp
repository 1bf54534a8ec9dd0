// From a view to its kernels. The larger engines have a source file for each element type, so that
// they build in parallel.
#include "cuda/common/engines.h"

namespace gradops::cuda {

template <class T>
void run_slices(const SliceView& view, Context& context);
template <class T>
void run_tiles(const SegmentView& view, Context& context);
template <class T>
void run_product(const SddmmView& view, Context& context);
template <class T>
void run_product(const SpmmView& view, Context& context);
template <class T>
void run_product(const DropoutFactorsView& view, Context& context);
void run_in_table(const SegmentView& view, Context& context);

void run(const SliceView& view, Context& context) {
  const bool widens = size_of(view.input_type) < size_of(view.result_type);
  with_dtype(widens ? view.input_type : view.result_type,
             [&](auto element) { run_slices<decltype(element)>(view, context); });
}

void run(const SegmentView& view, Context& context) {
  if (view.by_index.index.data != nullptr) return run_in_table(view, context);
  with_dtype(view.values.input_type,
             [&](auto element) { run_tiles<decltype(element)>(view, context); });
}

void run(const SddmmView& view, Context& context) {
  with_dtype(view.shape.type, [&](auto element) { run_product<decltype(element)>(view, context); });
}

void run(const SpmmView& view, Context& context) {
  with_dtype(view.shape.type, [&](auto element) { run_product<decltype(element)>(view, context); });
}

void run(const DropoutFactorsView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_product<decltype(element)>(view, context); });
}

}  // namespace gradops::cuda
