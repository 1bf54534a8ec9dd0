#include "cpu/pattern/walk.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

#include "cpu/common/engines.h"
#include "cpu/common/threads.h"

namespace gradops::cpu {
namespace {

struct HeavyLine {
  int64_t line, pieces, first_slot;
};

// Checks the offsets on the way.
std::vector<HeavyLine> find_heavy_lines(const Lines& lines) {
  std::vector<HeavyLine> heavy;
  std::mutex mutex;
  parallel_for(lines.count, 1, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line) {
      const int64_t begin = lines.offsets[line], end = lines.offsets[line + 1];
      if (!offsets_are_valid(line, lines.count, begin, end, lines.entries))
        report_offsets(lines.offsets, lines.count, lines.entries);
      if (end - begin <= kPieceEntries) continue;
      const std::lock_guard<std::mutex> lock(mutex);
      heavy.push_back({line, ceil_div(end - begin, kPieceEntries), 0});
    }
  });
  std::sort(heavy.begin(), heavy.end(), [](auto& a, auto& b) { return a.line < b.line; });
  for (size_t i = 1; i < heavy.size(); ++i)
    heavy[i].first_slot = heavy[i - 1].first_slot + heavy[i - 1].pieces;
  return heavy;
}

// The partners and positions of a stretch of entries, checked and widened to int64.
class IndexWindow {
 public:
  explicit IndexWindow(const Lines& lines) : lines_(lines) {}

  // Pieces come in rising order.
  void point(Piece& piece, int64_t begin) {
    if (begin + piece.entries + kEntriesAhead > end_) move_to(begin);
    piece.partners = partners_ + (begin - begin_);
    piece.positions = positions_ + (begin - begin_);
  }

 private:
  static constexpr int64_t kSize = 512;
  static_assert(kSize >= kPieceEntries + kEntriesAhead);

  void move_to(int64_t begin) {
    begin_ = begin;
    end_ = begin + kSize;
    const int64_t count = smaller(kSize, lines_.entries - begin);
    copy(lines_.partners, count, lines_.partner_count, partners_);
    copy(lines_.order, count, lines_.entries, positions_);
    for (int64_t* indices : {partners_, positions_}) std::fill(indices + count, indices + kSize, 0);
  }

  // A null `from` stands for the entries' own numbers.
  void copy(IndexArray from, int64_t count, int64_t limit, int64_t* to) const {
    if (from.data == nullptr) return std::iota(to, to + count, begin_);
    // The sign bit is set if an index is out of range. Comparisons don't always vectorise.
    uint64_t signs = 0;
    const IndexArray rest = from.from(begin_);
    for (int64_t i = 0; i < count; ++i) {
      const auto index = static_cast<uint64_t>(to[i] = rest[i]);
      signs |= index | (limit - 1 - index);
    }
    if (signs >> 63 == 0) return;
    const auto outside = [&](int64_t index) { return index < 0 || index >= limit; };
    const int64_t* bad = std::find_if(to, to + count, outside);
    report_index(std::to_string(*bad), std::to_string(limit), begin_ + (bad - to));
  }

  const Lines& lines_;
  int64_t begin_ = 0, end_ = 0;
  int64_t partners_[kSize], positions_[kSize];
};

// `A` is the accumulation type. Each piece of a heavy line has a slot: [sums, statistics, sums by
// mean], as far as the merge needs them.
template <class A>
class Walker {
 public:
  explicit Walker(const Walk& walk)
      : walk_(walk),
        lines_(walk.lines),
        heads_(walk.results.heads),
        statistics_at_(walk.results.size),
        by_mean_at_(statistics_at_ + (walk.merge == Merge::kAdd ? 0 : kStatistics * heads_)),
        slot_size_(by_mean_at_ + (walk.merge == Merge::kSoftmaxGrad ? walk.results.size : 0)),
        heavy_(find_heavy_lines(lines_)),
        batch_slots_(heavy_.empty() ? 0 : heavy_.back().first_slot + heavy_.back().pieces),
        slots_(new A[walk.batches * batch_slots_ * slot_size_]) {}

  void visit_pieces(void (*visit)(const void*, const Piece&), const void* context) const {
    const int64_t length = start_of(lines_.count);
    parallel_for(walk_.batches * length, walk_.entry_work, [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin / length; batch * length < end; ++batch)
        visit_stretch(batch, begin - batch * length, end - batch * length, visit, context);
    });
  }

  void merge_heavy_lines() const {
    if (slot_size_ == 0 || heavy_.empty()) return;
    const auto count = static_cast<int64_t>(heavy_.size());
    const int64_t work = batch_slots_ * slot_size_ / (count * heads_);
    parallel_for(walk_.batches * count * heads_, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const HeavyLine& heavy = heavy_[task / heads_ % count];
        const int64_t batch = task / heads_ / count;
        merge_tree(slot(batch, heavy), heavy.pieces, batch, task % heads_);
      }
    });
    parallel_for(walk_.batches * count, slot_size_, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) finish(task / count, heavy_[task % count]);
    });
  }

 private:
  // Threads take equal stretches of an axis on which a line counts as its entries plus kLineCost. A
  // piece belongs to the stretch in which it starts.
  static constexpr int64_t kLineCost = 2;
  int64_t start_of(int64_t line) const { return lines_.offsets[line] + line * kLineCost; }

  void visit_stretch(int64_t batch, int64_t from, int64_t to,
                     void (*visit)(const void*, const Piece&), const void* context) const {
    IndexWindow window(lines_);
    constexpr size_t kCacheLine = 64;
    size_t room = walk_.results.size * sizeof(A) + kCacheLine;
    const std::unique_ptr<char[]> memory(new char[room]);
    void* own_sums = memory.get();
    std::align(kCacheLine, room - kCacheLine, own_sums, room);

    int64_t line =
        partition_point(0, lines_.count, [&](int64_t i) { return start_of(i + 1) <= from; });
    for (; line < lines_.count; ++line) {
      const int64_t begin = lines_.offsets[line], entries = lines_.offsets[line + 1] - begin;
      const int64_t start = begin + line * kLineCost;
      if (start >= to) return;
      Piece piece{batch, line, 0, entries <= kPieceEntries, nullptr, nullptr, own_sums};
      const auto take = [&](int64_t first, int64_t count) {
        if (start + first < from || start + first >= to) return;
        piece.entries = static_cast<int>(count);
        window.point(piece, begin + first);
        visit(context, piece);
      };
      if (piece.whole) {
        piece.statistics = row_statistics(batch, line);
        take(0, entries);
        continue;
      }
      const HeavyLine& heavy = *std::partition_point(
          heavy_.begin(), heavy_.end(), [&](const HeavyLine& x) { return x.line < line; });
      const int64_t size = ceil_div(entries, heavy.pieces);
      for (int64_t i = 0; i < heavy.pieces; ++i) {
        A* sums = slot(batch, heavy) + i * slot_size_;
        piece.sums = sums;
        piece.statistics = sums + statistics_at_;
        piece.sums_by_mean = sums + by_mean_at_;
        take(i * size, smaller(size, entries - i * size));
      }
    }
  }

  // Leaves the result in the first slot.
  void merge_tree(A* slots, int64_t count, int64_t batch, int64_t head) const {
    if (count == 1) return;
    A* second = slots + count / 2 * slot_size_;
    merge_tree(slots, count / 2, batch, head);
    merge_tree(second, count - count / 2, batch, head);
    if (walk_.merge_pieces) return walk_.merge_pieces(batch, slots, second);
    if (walk_.merge != Merge::kAdd) return merge_softmax(slots, second, head);
    for_each_sum(head, [&](int64_t i) { slots[i] += second[i]; });
  }

  void merge_softmax(A* a, A* b, int64_t head) const {
    const auto statistic = [&](A* slot, int which) -> A& {
      return slot[statistics_at_ + which * heads_ + head];
    };
    const A max = std::max(statistic(a, kMax), statistic(b, kMax));
    const A sum_a = statistic(a, kSum) * std::exp(statistic(a, kMax) - max),
            sum_b = statistic(b, kSum) * std::exp(statistic(b, kMax) - max), sum = sum_a + sum_b;
    const A share_a = sum == 0 ? 0 : sum_a / sum, share_b = sum == 0 ? 0 : sum_b / sum;
    const auto blend = [&](int64_t i) { a[i] = share_a * a[i] + share_b * b[i]; };
    statistic(a, kMax) = max;
    statistic(a, kSum) = sum;
    for_each_sum(head, blend);
    if (walk_.merge != Merge::kSoftmaxGrad) return;
    // Centring a piece on the common mean adds share * (its mean - common mean) * its sums by mean.
    const A shift = share_a * share_b * (statistic(a, kMean) - statistic(b, kMean));
    blend(statistics_at_ + kMean * heads_ + head);
    for_each_sum(head, [&](int64_t i) {
      a[i] += shift * (a[by_mean_at_ + i] - b[by_mean_at_ + i]);
      blend(by_mean_at_ + i);
    });
  }

  template <class Visitor>
  void for_each_sum(int64_t head, Visitor visit) const {
    for (const LineResult& result : walk_.results.of) {
      const int64_t width = result.operand.width, first = result.at + head * width;
      for (int64_t i = first; i < first + width; ++i) visit(i);
    }
  }

  void finish(int64_t batch, const HeavyLine& heavy) const {
    A* merged = slot(batch, heavy);
    if (walk_.finish_pieces) return walk_.finish_pieces(batch, heavy.line, merged);
    walk_.finish(walk_.results, batch, heavy.line, merged);
    A* statistics = row_statistics(batch, heavy.line);
    if (statistics == nullptr) return;
    std::copy_n(merged + statistics_at_, kStatistics * heads_, statistics);
    A* sums = statistics + kSum * heads_;
    std::transform(sums, sums + heads_, sums, [](A sum) { return sum == 0 ? 0 : 1 / sum; });
  }

  A* slot(int64_t batch, const HeavyLine& heavy) const {
    return slots_.get() + (batch * batch_slots_ + heavy.first_slot) * slot_size_;
  }
  A* row_statistics(int64_t batch, int64_t line) const {
    A* all = static_cast<A*>(walk_.row_statistics);
    return all == nullptr ? nullptr : all + (batch * lines_.count + line) * kStatistics * heads_;
  }

  const Walk& walk_;
  const Lines& lines_;
  const int64_t heads_, statistics_at_, by_mean_at_, slot_size_;
  const std::vector<HeavyLine> heavy_;
  const int64_t batch_slots_;
  const std::unique_ptr<A[]> slots_;
};

}  // namespace

void for_each_piece(const Walk& walk, void (*visit)(const void*, const Piece&),
                    const void* context) {
  if (walk.lines.count == 0) return;
  with_dtype(walk.type, [&](auto element) {
    const Walker<Acc<decltype(element)>> walker(walk);
    walker.visit_pieces(visit, context);
    walker.merge_heavy_lines();
  });
}

}  // namespace gradops::cpu
