// Lets a test ask how the segment engine cut its last input, and which path it took.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace gradops {

// Both devices record:
//   tile_entries     entries in a tile
//   most_read_once   the longest group, beginning on a tile's edge, that is read only once
//   read_twice       1 if some group was too long for that
// CUDA also records:
//   band_entries, chunk_entries   entries for each warp, and for each thread
//   aligned, one_head             which variant of the kernel ran
//   gave_up                       tiles that stopped waiting for others, and were visited again
// A run in a table records only `table`. Solo tiles record `solo`, `aligned`, and the entries of a
// tile, a band and a chunk.
struct SegmentTrace {
  bool on = false;  // CUDA calls then wait for the device; not safe with concurrent calls
  std::map<std::string, int64_t> facts;
};

inline SegmentTrace segment_trace;

}  // namespace gradops
