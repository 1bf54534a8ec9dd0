// Lets a test ask how the segment engine cut its last input, and which path it took.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace gradops {

// Both devices record `tile_entries`, the entries in a tile, and `most_whole_entries`, the longest
// group that is not shared between tasks. The CPU records `has_long_group`, and CUDA the other
// sizes of its plan. A run in a table records only `table`.
struct SegmentTrace {
  bool on = false;  // not safe with concurrent calls
  std::map<std::string, int64_t> facts;
};

inline SegmentTrace segment_trace;

}  // namespace gradops
