// From the sorted lines of entries to each line's offset.
#pragma once

#include "core/common.h"

namespace gradops::cpu {

// Writes `lines + 1` offsets. `sorted` is trusted to be in order, and to lie in [0, lines).
void write_offsets(IndexArray sorted, int64_t entries, int64_t lines, int64_t* offsets);

// Throws MalformedIndices unless `write_offsets` may trust these.
void check_sorted(const int64_t* sorted, int64_t entries, int64_t lines);

// Looks at a few samples only, which rejects most unsorted indices without a pass over them.
bool may_be_sorted(IndexArray index, int64_t entries);

}  // namespace gradops::cpu
