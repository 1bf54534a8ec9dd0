// The CPU engines' entry points. Equal inputs give equal bits whatever the number of threads.
#pragma once

#include <stdexcept>

#include "core/match.h"
#include "core/pattern.h"
#include "core/views.h"

namespace gradops::cpu {

// Says what is wrong with offsets or indices; the operator adds whose they are.
class MalformedIndices : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_bad_offsets(int64_t entries, int64_t line);

void run(const SliceView& view);
void run(const SegmentView& view);
void run(const MatrixVectorView& view);
void run(const KeyView& view);
void run(const MatchView& view);
void run(const PatternView& view);

// Writes the keys in ascending order and, to `order`, the entry that each came from. Stable.
void run(const KeyView& view, void* order);

// "baseline", "avx2" or "avx512".
const char* instruction_set();

}  // namespace gradops::cpu
