// The CPU engines' entry points. Equal inputs give equal bits whatever the number of threads.
#pragma once

#include <stdexcept>
#include <string>

#include "core/index/match.h"
#include "core/pattern/attention.h"
#include "core/pattern/products.h"
#include "core/slice/views.h"

namespace gradops {
// In core/pattern/messages.h.
struct AggregateView;
struct AggregateGradView;
}  // namespace gradops

namespace gradops::cpu {

// Says what is wrong with offsets or indices; the operator adds whose they are.
class MalformedIndices : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Names the first of `lines + 1` offsets that does not rise from 0 to `entries`.
[[noreturn]] void report_offsets(IndexArray offsets, int64_t lines, int64_t entries);
[[noreturn]] void report_index(const std::string& found, const std::string& extents, int64_t entry);
[[noreturn]] void report_unsorted(int64_t entry);

void run(const SliceView& view);
void run(const SegmentView& view);
void run(const MatrixVectorView& view);
void run(const KeyView& view);
void run(const SortView& view);
void run(const MatchView& view);
void run(const SddmmView& view);
void run(const SpmmView& view);
void run(const DropoutFactorsView& view);
void run(const AttentionView& view);
void run(const AttentionGradView& view);
void run(const AggregateView& view);
void run(const AggregateGradView& view);

// "baseline", "avx2" or "avx512".
const char* instruction_set();

}  // namespace gradops::cpu
