// Shares the pieces of a pattern's lines between threads, and merges those of heavy lines.
#pragma once

#include <functional>

#include "cpu/pattern/pieces.h"

namespace gradops::cpu {

// How the sums of two pieces become one.
enum class Merge : uint8_t {
  kAdd,
  kSoftmax,      // each piece counts by its share of the softmax
  kSoftmaxGrad,  // as kSoftmax, once both pieces are centred on their common mean
};

struct Walk {
  Lines lines;
  Dtype type{};
  int64_t batches = 1;
  int64_t entry_work = 1;  // about how many elements are read for an entry
  const LineResults& results;
  FinishLine finish = nullptr;
  Merge merge = Merge::kAdd;
  void* row_statistics = nullptr;  // written if not null: [batches, lines, kStatistics, heads]
  // For pieces that leave something other than sums, these take the place of `merge` and `finish`.
  std::function<void(int64_t batch, void* into, const void* from)> merge_pieces;
  std::function<void(int64_t batch, int64_t line, const void* merged)> finish_pieces;
};

// Calls `visit(context, piece)` for every piece of every batch. An empty line is an empty piece.
// Throws MalformedIndices before a kernel could see a bad index.
void for_each_piece(const Walk& walk, void (*visit)(const void*, const Piece&),
                    const void* context);

template <class Visitor>
void for_each_piece(const Walk& walk, const Visitor& visit) {
  const auto call = [](const void* context, const Piece& piece) {
    (*static_cast<const Visitor*>(context))(piece);
  };
  for_each_piece(walk, call, &visit);
}

}  // namespace gradops::cpu
