// The CUDA thresholds that can be changed at run time, so that a test reaches both sides of one
// with small inputs. Every other is a constant beside its engine. Measured on an H100 and an H200.
#pragma once

namespace gradops::cuda {

constexpr int kWarp = 32;

// clang-format off
#define GRADOPS_THRESHOLDS(X)                                                                      \
  /* Slices. */                                                                                    \
  X(most_cluster_blocks, 16)      /* a slice that needs more blocks is read twice */               \
  X(most_shared_kb, 99)           /* for a block, if the card has as much */                       \
  X(row_round_threads, 1024)      /* the largest block that works on part of a row */              \
  /* Segments. */                                                                                  \
  X(tile_kb, 0)                   /* of shared memory, up to 46; 0 suits it to the card */         \
  X(tile_least_blocks, 4)         /* for each multiprocessor, before tiles grow */                 \
  X(tile_most_waiting, 3)         /* of a group's blocks, for each multiprocessor; 4 to 6 fit */   \
  X(tile_most_polls, 512)         /* after which a waiting block gives up */                       \
  X(tile_most_pieces, 2048)       /* that the groups too long to wait are reduced in */            \
  X(tile_most_channels, 32)       /* of segment_reduce; more take the pattern engine */            \
  X(grid_sort_most_blocks, 1024)  /* if the card runs as many at once; more take CUB's sort */     \
  /* An unsorted index, summed in a table instead of being sorted. */                              \
  X(table_least_entries, 1 << 20)                                                                  \
  X(table_window_kb, 0)           /* the part of the table for one sweep; 0 suits it to L2 */      \
  X(table_most_cells, 12 << 20)                                                                    \
  X(table_most_heads, 3)                                                                           \
  /* mv_grad. */                                                                                   \
  X(mv_least_blocks, 8)           /* for each multiprocessor, before a block takes more rows */    \
  /* Patterns. */                                                                                  \
  X(attention_piece_entries, 0)   /* of a heavy line; 0 suits them to the pattern */               \
  X(pattern_most_narrow, 0x7fffffff) /* the largest count or stride for 32-bit indices */
// clang-format on

struct Tuning {
#define GRADOPS_MEMBER(name, value) int name = value;
  GRADOPS_THRESHOLDS(GRADOPS_MEMBER)
#undef GRADOPS_MEMBER
};

inline Tuning tuning;

}  // namespace gradops::cuda
