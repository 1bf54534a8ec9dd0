// Reduces groups on the CPU by an index that need not be sorted.
#pragma once

#include "core/slice/views.h"

namespace gradops::cpu {

// With more heads, sorting the index costs little beside reading the values.
constexpr int64_t kMostTableHeads = 16;

struct IndexSurvey {
  bool sorted;
  int64_t groups;  // above every index, and at most twice as large as it need be
};

// Throws MalformedIndices unless every index lies in [0, bound). There is at least one entry.
IndexSurvey survey_index(IndexArray index, int64_t entries, int64_t bound);

// For a surveyed index, and contiguous [entries, heads] values of 32 bits or fewer.
void run_table(const SegmentView& view);

}  // namespace gradops::cpu
