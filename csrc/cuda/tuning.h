// Every threshold that chooses between CUDA strategies, measured on an H100.
#pragma once

#include <utility>

namespace gradops::cuda {

constexpr int kWarp = 32;

struct Tuning {
  // Rows in registers.
  int row_block_threads = 128;      // block size when several rows share a block
  int row_light_packs = 8;          // up to here a thread holds one pack, not several
  int row_most_threads = 512;       // a row that needs more is split across blocks
  int row_split_threads = 256;      // block size for split rows
  int row_least_ragged_packs = 12;  // shorter misaligned rows go to the tile kernel

  // Tiles in shared memory.
  int tile_bytes = 32768;       // of all inputs together
  int tile_most_bytes = 65536;  // a tile may grow to this to keep its slices whole
  int tile_run_bytes = 128;     // the least contiguous run worth fetching
  int tile_two_pass_run_bytes = 256;

  // A slice or group spread over more blocks than this is read twice instead of held on chip.
  int most_exchanging_blocks = 128;
  int most_segment_blocks = 64;

  // mv_grad.
  int mv_rows_per_thread = 32;
  int mv_write_rows_per_thread = 8;
  int mv_least_ragged_packs = 8;
  int mv_blocks_per_multiprocessor = 32;
};

inline Tuning tuning;

constexpr std::pair<const char*, int Tuning::*> kThresholds[] = {
    {"row_block_threads", &Tuning::row_block_threads},
    {"row_light_packs", &Tuning::row_light_packs},
    {"row_most_threads", &Tuning::row_most_threads},
    {"row_split_threads", &Tuning::row_split_threads},
    {"row_least_ragged_packs", &Tuning::row_least_ragged_packs},
    {"tile_bytes", &Tuning::tile_bytes},
    {"tile_most_bytes", &Tuning::tile_most_bytes},
    {"tile_run_bytes", &Tuning::tile_run_bytes},
    {"tile_two_pass_run_bytes", &Tuning::tile_two_pass_run_bytes},
    {"most_exchanging_blocks", &Tuning::most_exchanging_blocks},
    {"most_segment_blocks", &Tuning::most_segment_blocks},
    {"mv_rows_per_thread", &Tuning::mv_rows_per_thread},
    {"mv_write_rows_per_thread", &Tuning::mv_write_rows_per_thread},
    {"mv_least_ragged_packs", &Tuning::mv_least_ragged_packs},
    {"mv_blocks_per_multiprocessor", &Tuning::mv_blocks_per_multiprocessor},
};

}  // namespace gradops::cuda
