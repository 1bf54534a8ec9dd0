#include "cpu/slice/slices.h"

#include <memory>

#include "cpu/common/engines.h"
#include "cpu/common/staging.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

// The view cut into boxes of one size, numbered with the columns fastest and the rows next.
struct Partition {
  const SliceView& view;
  int64_t slabs, rows, columns;

  int64_t strips() const { return ceil_div(view.inner, columns); }
  int64_t parts() const { return ceil_div(view.length, rows); }
  int64_t stacks() const { return ceil_div(view.outer, slabs); }
  int64_t count() const { return view.batches() * stacks() * parts() * strips(); }

  Region region(int64_t index) const {
    const int64_t part = index / strips(), stack = part / parts();
    return {stack / stacks(), piece_of(view.outer, slabs, stack % stacks()),
            piece_of(view.length, rows, part % parts()),
            piece_of(view.inner, columns, index % strips())};
  }

  template <class Visitor>
  void for_each(IndexArray order, Visitor visit, bool backwards = false) const {
    parallel_for(count(), slabs * rows * columns, [&](int64_t begin, int64_t end) {
      Stager stager(view, order);
      for (int64_t step = 0; step < end - begin; ++step) {
        const int64_t index = backwards ? end - 1 - step : begin + step;
        visit(index, stager, stager.open(region(index)));
      }
    });
  }
};

void run_in_parts(const Partition& partition, IndexArray order, const FormulaKernels& kernels) {
  const int64_t strips = partition.strips(), parts = partition.parts();
  const FormulaTraits traits = traits_of(partition.view.formula);
  const int size = (2 + traits.side_sums) * size_of(accumulation_type(partition.view.input_type));
  const int64_t panel_bytes = parts * partition.columns * size;
  std::vector<char> partials(partition.count() / parts * panel_bytes);
  const auto first_set = [&](int64_t index) {
    return partials.data() + (index / (strips * parts) * strips + index % strips) * panel_bytes;
  };
  partition.for_each(order, [&](int64_t index, Stager&, const Box& box) {
    kernels.reduce(box, first_set(index) + index / strips % parts * box.columns * size);
  });
  parallel_for(
      partition.count() / parts, parts * partition.columns, [&](int64_t begin, int64_t end) {
        for (int64_t panel = begin; panel < end; ++panel) {
          kernels.merge(partials.data() + panel * panel_bytes, parts,
                        piece_of(partition.view.inner, partition.columns, panel % strips).size);
        }
      });
  const auto map = [&](int64_t index, Stager& stager, const Box& box) {
    kernels.map(box, first_set(index));
    stager.commit();
  };
  // Backwards, to begin with what is still in the cache.
  if (traits.maps) return partition.for_each(order, map, true);
  SliceView first_row = partition.view;
  first_row.length = 1;
  Partition{first_row, 1, 1, partition.columns}.for_each(
      order, [&](int64_t panel, Stager& stager, const Box& box) {
        kernels.map(box, partials.data() + panel * panel_bytes);
        stager.commit();
      });
}

// Keeps each slice's loss and weight, and adds them up in one order.
template <class A>
void run_and_summarize(SliceView view, const FormulaKernels& kernels) {
  const int64_t slices = view.batches() * view.outer * view.inner;
  const std::unique_ptr<A[]> values(new A[2 * slices]);
  Operand dense{nullptr, view.inner, 0, 1};
  for (int64_t d = 0, stride = view.outer * view.inner; d < view.batch_dims;
       stride *= view.batch[d++])
    dense.batch[d] = stride;
  Operand* last_two = view.per_slice + traits_of(view.formula).per_slice - 2;
  for (const int i : {0, 1}) (last_two[i] = dense).data = values.get() + i * slices;
  run_slices(view, {}, kernels);
  double loss = 0, weight = 0;
  for (int64_t i = 0; i < slices; ++i) loss += values[i], weight += values[slices + i];
  *static_cast<A*>(view.summary.loss) = static_cast<A>(view.summary.reduced(loss, weight));
  *static_cast<A*>(view.summary.weight) = static_cast<A>(weight);
}

}  // namespace

void run_slices(const SliceView& view, IndexArray order, const FormulaKernels& kernels) {
  // Narrower strips would waste the prefetcher; the cache holds this much between reduce and map.
  constexpr int64_t kLeastColumns = 256, kCachedElements = 1 << 16;
  const auto run_whole = [&](int64_t, Stager& stager, const Box& box) {
    kernels.whole(box);
    stager.commit();
  };
  if (view.length * smaller(view.inner, kLeastColumns) > kMostWholeElements) {
    const int64_t columns = smaller(view.inner, kMostColumns);
    const Partition parts{view, 1, even_piece(view.length, kCachedElements / columns), columns};
    if (!traits_of(view.formula).reduces) return parts.for_each(order, run_whole);
    return run_in_parts(parts, order, kernels);
  }
  const int64_t fitting = larger(power_of_two_below(kCachedElements / view.length), kLeastColumns);
  const int64_t columns = smaller(view.inner, smaller(fitting, kMostColumns));
  const int64_t slabs = smaller(ceil_div(kTaskElements, view.length * columns), view.outer);
  Partition{view, slabs, view.length, columns}.for_each(order, run_whole);
}

void run(const SliceView& view) {
  const FormulaKernels kernels = best_kernels().for_slices(view.formula, view.input_type);
  if (view.summary.loss == nullptr) return run_slices(view, {}, kernels);
  if (view.input_type == Dtype::kFloat64) return run_and_summarize<double>(view, kernels);
  run_and_summarize<float>(view, kernels);
}

}  // namespace gradops::cpu
