// Walks the logits of a linear layer a few thousand rows at a time, and never holds them whole.
#pragma once

#include "ops/loss/token_scores.h"

namespace gradops {

// The differentiable arguments of a head, and their gradients, in this order.
enum HeadPart : uint8_t { kHeadInput, kHeadWeight, kHeadBias, kHeadParts };

// A head is a language model's last linear layer. Its operators begin with these arguments.
struct Head {
  static constexpr size_t kSlots = kHeadParts + Scoring::kSlots + 1;
  static std::string schema();

  Tensor input, weight, bias;
  Scoring scoring;
  // Empty, or one tensor with the numbers of the rows that are not ignored. As a list it is not a
  // saved tensor, so a checkpoint's two passes need not agree on it.
  Tensors rows;

  static Head in(Values slots);
  Stack slots(Values rest = {}) const;
  void check_parts() const;
  // Checks the scoring too, for a head that holds all the classes.
  void check() const;
  c10::SymInt classes() const { return weight.sym_size(0); }
};

// Here, a tensor with a value for each row is a vector over the walked rows, which are `Head::rows`
// if that is given.
class HeadChunks {
 public:
  struct Chunk {
    int64_t first;
    Tensor input, logits;
    Scoring scoring;
    int64_t first_class = 0;

    // This chunk's rows of `per_row`. A 0-D or undefined tensor is returned as it is.
    Tensor part_of(const Tensor& per_row) const;
  };

  // `wanted` has a bit for each part whose gradient the chunks will add up. Visits that know the
  // rows' scores already can take chunks that hold only some of the classes.
  HeadChunks(const Head& head, uint32_t wanted, bool may_split_classes = false);

  const Tensor& targets() const { return targets_; }
  Tensor walked(const Tensor& per_row) const;
  // Undoes `walked`: `values` in the shape of the targets, with zeros for the skipped rows.
  Tensor unwalked(const Tensor& values) const;

  // If any gradient is wanted, `visit` must overwrite the chunk's logits with their gradient.
  void walk(c10::function_ref<void(const Chunk&)> visit);

  // Sums over chunks of rows are not rounded to 16 bits. A gradient that is not wanted is empty.
  Tensors gradients() const { return gradients_; }

 private:
  bool wants(HeadPart part) const { return (wanted_ & positions(part)) != 0; }
  int64_t rows_per_chunk() const;
  void walk_classes(c10::function_ref<void(const Chunk&)> visit);
  void compute_logits(Tensor logits, const Tensor& input, int64_t first_class) const;
  void keep_input_gradient(const Chunk& chunk, const Tensor& gradient);
  void add_gradients(const Chunk& chunk);

  const Head& head_;
  uint32_t wanted_;
  Tensor rows_, input_, targets_;
  // The first class and the size of each run of classes that gets products of its own.
  c10::SmallVector<std::pair<int64_t, int64_t>, 2> blocks_;
  bool by_classes_ = false;
  Tensors gradients_;
};

// `input` with zeros in the ignored rows, whose NaN would otherwise reach the weight's gradient.
Tensor counted_rows(const Tensor& input, const Scoring& scoring);

// The gradients of a head's parts, with nothing written.
Tensors allocate_head_gradients(const Head& head, uint32_t wanted);

}  // namespace gradops
