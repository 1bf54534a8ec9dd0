#include "ops/head/chunks.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include <algorithm>

#include "ops/framework/cards.h"

namespace gradops {
namespace {

// cuBLAS is several times as slow on rows of logits that are not aligned.
constexpr int64_t kAlignedClasses = 64;
// Every chunk reads the whole weight and updates the sum of its gradient, so chunks are large.
constexpr int64_t kMostChunkRows = 4096, kMostChunkBytes = 1'200'000'000, kTileRows = 128;

int64_t pitch_of(const Tensor& weight) { return round_up(weight.size(0), kAlignedClasses); }

// Whether PyTorch can add a product of such 16-bit matrices to a float32 one.
bool has_widening_product(const Tensor& matrix) {
  constexpr bool kIsRecent = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11;
  if (!kIsRecent || !matrix.is_cuda()) return false;
  return matrix.scalar_type() == at::kHalf ? !at::globalContext().allowFP16AccumulationCuBLAS()
                                           : card_of(matrix.device()).multiplies_bfloat16();
}

// On some CPUs, BLAS adds the terms of a thin product one by one, and so loses the small ones.
constexpr int64_t kThinSide = 16, kPieceTerms = 256;

bool needs_pieces(const Tensor& a, const Tensor& b) {
  return a.is_cpu() && a.scalar_type() == at::kFloat && a.size(1) > kPieceTerms &&
         smaller(a.size(0), b.size(1)) < kThinSide;
}

Tensor product_in_pieces(const Tensor& a, const Tensor& b) {
  Tensor sum = at::zeros({a.size(0), b.size(1)}, a.options().dtype(at::kDouble));
  for (int64_t first = 0; first < a.size(1); first += kPieceTerms)
    sum.add_(a.slice(1, first, first + kPieceTerms).mm(b.slice(0, first, first + kPieceTerms)));
  return sum.to(at::kFloat);
}

// sum += a @ b, or sum = a @ b if `is_first`. `sum` is in the accumulation type.
void add_product(Tensor sum, const Tensor& a, const Tensor& b, bool is_first) {
  const int kept = is_first ? 0 : 1;
  if (a.scalar_type() != sum.scalar_type() && has_widening_product(a)) {
    at::addmm_out(sum, sum, a, b, sum.scalar_type(), kept, 1);
  } else if (a.scalar_type() == at::kBFloat16) {
    // Rounding each partial product loses no more than rounding their sum. float16 lacks the range.
    is_first ? sum.copy_(a.mm(b)) : sum.add_(a.mm(b));
  } else if (needs_pieces(a, b)) {
    is_first ? sum.copy_(product_in_pieces(a, b)) : sum.add_(product_in_pieces(a, b));
  } else {
    sum.addmm_(wide(a), wide(b), kept);
  }
}

}  // namespace

std::string Head::schema() {
  return c10::str("Tensor input, Tensor linear_weight, Tensor? linear_bias, ", Scoring::kSchema,
                  ", Tensor[] rows");
}

Head Head::in(Values slots) {
  return {slots[kHeadInput].toTensor(), slots[kHeadWeight].toTensor(), tensor_in(slots[kHeadBias]),
          Scoring::in(slots.slice(kHeadParts)), slots[kSlots - 1].toTensorVector()};
}

Stack Head::slots(Values rest) const {
  Stack all = scoring.between({input, weight, bias}, {rows});
  all.insert(all.end(), rest.begin(), rest.end());
  return all;
}

void Head::check() const {
  check_parts();
  scoring.check({"input", input}, classes());
}

void Head::check_parts() const {
  const Checks check = scoring.checks();
  const Argument hidden{"input", input}, matrix{"linear_weight", weight};
  check.strided(hidden);
  check.floating(hidden);
  TORCH_CHECK(input.dim() > 0, check.op, ": input must have a dim of features, but is 0-D");
  check.strided(matrix);
  check.rank(matrix, 2);
  TORCH_SYM_CHECK(weight.sym_size(1).sym_eq(input.sym_size(-1)), check.op,
                  ": linear_weight has shape ", weight.sym_sizes(),
                  ", but must have shape [classes, ", input.sym_size(-1), "]");
  check.same_dtype(matrix, hidden);
  check.same_device(matrix, hidden);
  if (!bias.defined()) return;
  check.strided({"linear_bias", bias});
  check.shape({"linear_bias", bias}, classes());
  check.same_dtype({"linear_bias", bias}, hidden);
  check.same_device({"linear_bias", bias}, hidden);
}

Tensor counted_rows(const Tensor& input, const Scoring& scoring) {
  return input.masked_fill(scoring.target.to(at::kLong).eq(scoring.ignore_index).unsqueeze(-1), 0);
}

Tensors allocate_head_gradients(const Head& head, uint32_t wanted) {
  Tensors gradients;
  for (const Tensor* part : {&head.input, &head.weight, &head.bias}) {
    const bool is_wanted = part->defined() && (wanted & positions(gradients.size())) != 0;
    const at::ScalarType type =
        gradients.empty() ? head.input.scalar_type() : accumulation_dtype(head.input);
    const c10::SymInt nothing = 0;
    gradients.push_back(
        at::empty_symint(is_wanted ? part->sym_sizes() : c10::SymIntArrayRef(nothing),
                         head.input.options().dtype(type)));
  }
  return gradients;
}

Tensor HeadChunks::Chunk::part_of(const Tensor& per_row) const {
  return per_row.defined() && per_row.dim() > 0 ? per_row.narrow(0, first, input.size(0)) : per_row;
}

HeadChunks::HeadChunks(const Head& head, uint32_t wanted, bool may_split_classes)
    : head_(head),
      wanted_(head.bias.defined() ? wanted : wanted & ~positions(kHeadBias)),
      rows_(head.rows.empty() ? Tensor() : head.rows[0]),
      input_(head.input.reshape({head.scoring.target.numel(), head.input.size(-1)})),
      targets_(walked(head.scoring.target.reshape(-1)).to(at::kLong)) {
  // The classes past the last multiple of kAlignedClasses get small products of their own, which
  // avoids a padded copy of the weight.
  const int64_t classes = head.weight.size(0), odd = classes % kAlignedClasses;
  if (odd > 0) blocks_.emplace_back(classes - odd, odd);
  if (classes > odd) blocks_.emplace_back(0, classes - odd);
  const int64_t rows = targets_.numel();
  const bool has_products = rows > 0 && classes > 0;
  by_classes_ = may_split_classes && wants(kHeadWeight) && rows > 0 && 2 * rows <= classes;
  gradients_ = allocate_head_gradients(head, wanted & ~(by_classes_ ? positions(kHeadWeight) : 0));
  if (by_classes_) gradients_[kHeadWeight] = at::empty(head.weight.sizes(), input_.options());
  if (rows_.defined() || !has_products) gradients_[kHeadInput].zero_();
  if (!has_products) gradients_[kHeadWeight].zero_();
  gradients_[kHeadBias].zero_();
}

Tensor HeadChunks::walked(const Tensor& per_row) const {
  if (!per_row.defined() || per_row.dim() == 0) return per_row;
  return rows_.defined() ? per_row.reshape(-1).index_select(0, rows_) : per_row.reshape(-1);
}

Tensor HeadChunks::unwalked(const Tensor& values) const {
  Tensor all = at::empty(head_.scoring.target.sizes(), values.options());
  rows_.defined() ? all.zero_().view(-1).index_copy_(0, rows_, values) : all.view(-1).copy_(values);
  return all;
}

// A 16-bit weight's gradient is rounded only after the walk. Until then, chunks may take the memory
// that the rounded gradient will need.
int64_t HeadChunks::rows_per_chunk() const {
  const Tensor& weight = head_.weight;
  const int64_t rows = targets_.numel(), element = weight.element_size();
  const bool has_room = wants(kHeadWeight) && element == 2;
  const int64_t bytes = kMostChunkBytes + (has_room ? weight.numel() * element : 0),
                most = larger(kMostChunkRows, has_room ? 2 * weight.size(1) : 0);
  const int64_t fitting = std::clamp<int64_t>(bytes / (pitch_of(weight) * element), 1, most);
  const int64_t multiple = fitting < kTileRows ? 1 : kTileRows;
  return smaller(rows, even_piece(rows, fitting / multiple * multiple, multiple));
}

void HeadChunks::walk(c10::function_ref<void(const Chunk&)> visit) {
  const int64_t rows = targets_.numel(), classes = head_.weight.size(0);
  if (rows == 0 || classes == 0) return;
  if (by_classes_) return walk_classes(visit);
  const int64_t most = rows_per_chunk();
  const Tensor room =
      at::empty({most, pitch_of(head_.weight)}, input_.options()).narrow(1, 0, classes);
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t count = smaller(most, rows - first);
    Chunk chunk{first,
                rows_.defined() ? input_.index_select(0, rows_.narrow(0, first, count))
                                : input_.narrow(0, first, count),
                room.narrow(0, 0, count), head_.scoring};
    chunk.scoring.target = chunk.part_of(targets_);
    for (const auto& [first_class, size] : blocks_)
      compute_logits(chunk.logits.narrow(1, first_class, size), chunk.input, first_class);
    visit(chunk);
    add_gradients(chunk);
  }
}

// A chunk of classes completes its rows of the weight's gradient, and adds to the input's gradient,
// which is the smaller of the two.
void HeadChunks::walk_classes(c10::function_ref<void(const Chunk&)> visit) {
  const int64_t rows = targets_.numel(), pitch = pitch_of(head_.weight);
  const int64_t elements = smaller(kMostChunkBytes / input_.element_size(), kMostChunkRows * pitch);
  const int64_t fitting = larger(elements / rows / kAlignedClasses, 1) * kAlignedClasses,
                most = even_piece(pitch, fitting, kAlignedClasses);
  Chunk chunk{0, rows_.defined() ? input_.index_select(0, rows_) : input_, {}, head_.scoring};
  chunk.scoring.target = targets_;
  const Tensor input = rows_.defined() ? chunk.input : counted_rows(chunk.input, chunk.scoring);
  const Tensor room = at::empty({rows, most}, input.options());
  const at::ScalarType exact = accumulation_dtype(input);
  const Tensor of_input =
      wants(kHeadInput) ? at::empty(input.sizes(), input.options().dtype(exact)) : Tensor();
  for (const auto& [begin, size] : blocks_) {
    for (int64_t first = begin; first < begin + size; first += most) {
      const int64_t count = smaller(most, begin + size - first);
      const Tensor grad = chunk.logits = room.narrow(1, 0, count);
      chunk.first_class = first;
      compute_logits(chunk.logits, chunk.input, first);
      visit(chunk);
      if (wants(kHeadInput))
        add_product(of_input, grad, head_.weight.narrow(0, first, count),
                    first == blocks_[0].first);
      Tensor of_weight = gradients_[kHeadWeight].narrow(0, first, count);
      if (input.scalar_type() == exact) {
        add_product(of_weight, grad.t(), input, true);
      } else {
        at::mm_out(of_weight, grad.t(), input);
      }
      if (wants(kHeadBias))
        gradients_[kHeadBias].narrow(0, first, count).copy_(grad.sum(0, false, exact));
    }
  }
  if (wants(kHeadInput)) keep_input_gradient(chunk, of_input.to(input.scalar_type()));
}

void HeadChunks::compute_logits(Tensor logits, const Tensor& input, int64_t first_class) const {
  const int64_t size = logits.size(1);
  const Tensor weight = head_.weight.narrow(0, first_class, size).t();
  head_.bias.defined()
      ? at::addmm_out(logits, head_.bias.narrow(0, first_class, size), input, weight)
      : at::mm_out(logits, input, weight);
}

void HeadChunks::add_gradients(const Chunk& chunk) {
  const Tensor input = wants(kHeadWeight) && !rows_.defined()
                           ? counted_rows(chunk.input, chunk.scoring)
                           : chunk.input;
  Tensor of_input;
  for (const auto& [first, size] : blocks_) {
    const Tensor grad = chunk.logits.narrow(1, first, size),
                 weight = head_.weight.narrow(0, first, size);
    if (wants(kHeadInput) && needs_pieces(grad, weight)) {
      of_input = plus(of_input, product_in_pieces(grad, weight));
    } else if (wants(kHeadInput)) {
      of_input = of_input.defined() ? of_input.addmm_(grad, weight) : grad.mm(weight);
    }
    if (wants(kHeadWeight))
      add_product(gradients_[kHeadWeight].narrow(0, first, size), grad.t(), input,
                  chunk.first == 0);
  }
  if (wants(kHeadBias))
    gradients_[kHeadBias].add_(chunk.logits.sum(0, false, accumulation_dtype(input_)));
  if (wants(kHeadInput)) keep_input_gradient(chunk, of_input);
}

void HeadChunks::keep_input_gradient(const Chunk& chunk, const Tensor& gradient) {
  Tensor all = gradients_[kHeadInput].view(input_.sizes());
  rows_.defined() ? all.index_copy_(0, chunk.part_of(rows_), gradient)
                  : chunk.part_of(all).copy_(gradient);
}

}  // namespace gradops
