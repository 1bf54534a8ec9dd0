// What the engines need to know of a GPU, and of the code that this build has for it.
#pragma once

namespace gradops::cuda {

// The shared memory that a block may have on Turing, and on every later card.
constexpr int kLeastSharedBytes = 64 * 1024, kMostSharedBytes = 99 * 1024;

struct Card {
  int multiprocessors = 0, l2_bytes = 0;
  int shared_bytes = 0;  // for one block, up to kMostSharedBytes
  int cluster_blocks = 1;
  // The architecture of the code that runs, as in sm_90, or 0 if there is none. Code for an older
  // card runs on a newer one too, but without the newer instructions.
  int built_for = 0;
  int multiprocessor_shared_bytes = 0;

  bool is_served() const { return built_for > 0; }
  bool multiplies_bfloat16() const { return built_for >= 80; }
  bool overlaps_kernels() const { return built_for >= 90; }
};

// Queries the current device. That costs several launches' time, so callers keep the answer.
Card ask_card();

}  // namespace gradops::cuda
