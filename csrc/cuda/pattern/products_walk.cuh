// How sddmm and spmm cut a pattern into pieces, and what a team does with one.
//
// The entries are divided into equal stretches. A line with more entries than a stretch is heavy,
// and is cut where stretches meet. Each stretch searches the offsets for the heavy line that holds
// its first entry, so there is no plan to store and no atomic.
#pragma once

#include "core/pattern/products.h"
#include "cuda/pattern/products_team.cuh"

namespace gradops::cuda::products {

// Shorter stretches cost more in partial sums than they gain in balance.
constexpr int64_t kStretchEntries = 128;
// Partial sums are added in a tree with this many children to a node.
constexpr int64_t kMergeWidth = 64;

// Consecutive entries of one line, or none.
struct Piece {
  int64_t line = -1, begin = 0, end = 0;
  int64_t stretch = -1;  // set if the line is heavy
  bool valid = true;     // false if the line's offsets are malformed

  __device__ __forceinline__ bool exists() const { return line >= 0; }

  static __device__ __forceinline__ Piece of_line(const Lines& lines, int64_t line) {
    const int64_t begin = lines.offsets[line], end = lines.offsets[line + 1];
    if (!offsets_are_valid(line, lines.count, begin, end, lines.entries))
      return {-1, 0, 0, -1, false};
    return {line, begin, end};
  }
};

// A kernel's argument. `View` is SddmmView or SpmmView.
template <class View>
struct Launch {
  View view;
  int64_t stretches;                    // 0 if no line can be heavy
  int64_t tasks = 0;                    // of one batch and head: the stretches, and then any lines
  int lane_bits = 0, subteam_bits = 0;  // a team is 2^subteam_bits subteams of 2^lane_bits lanes
  // Only spmm has partial sums.
  int64_t* owners = nullptr;  // [stretches]: the line of each one's piece, or -1
  void* slots = nullptr;      // [batches, stretches, heads, width], in the accumulation type
  int64_t merge_step = 1;     // between the slots that a merge reads

  explicit Launch(const View& view)
      : view(view),
        stretches(view.shape.lines.entries > kStretchEntries
                      ? ceil_div(view.shape.lines.entries, kStretchEntries)
                      : 0) {}

  __device__ __forceinline__ Piece light_line(int64_t line) const {
    const Piece whole = Piece::of_line(view.shape.lines, line);
    if (stretches > 0 && whole.end - whole.begin > kStretchEntries) return {};
    return whole;
  }

  // The line's first piece reaches back to its beginning.
  __device__ __forceinline__ Piece heavy_piece(int64_t stretch) const {
    const Lines& lines = view.shape.lines;
    const int64_t edge = stretch * kStretchEntries;
    const int64_t line = partition_point(0, lines.count - 1,
                                         [&](int64_t i) { return lines.offsets[i + 1] <= edge; });
    const Piece whole = Piece::of_line(lines, line);
    if (whole.end - whole.begin <= kStretchEntries) return {};
    return {line, edge - whole.begin < kStretchEntries ? whole.begin : edge,
            smaller(whole.end, edge + kStretchEntries), stretch};
  }
};

// One head of one batch. `Team` is a ProductTeam, and `View` is SddmmView or SpmmView. The teams of
// a warp stay in step for the sake of their shuffles, so one whose piece is shorter, or does not
// exist, runs on with zeros.
template <class Team, class View>
class Worker {
  using T = typename Team::Element;
  using A = Acc<T>;
  using Share = typename Team::template Share<T>;
  using Sum = typename Team::Sum;
  using Index = typename Team::Index;
  static constexpr int kInFlight = Team::kInFlight;

 public:
  __device__ __forceinline__ Worker(const Launch<View>& launch, const Team& team, int64_t batch,
                                    int64_t head)
      : launch_(launch), view_(launch.view), team_(team), batch_(batch), head_(head) {}

  // If kRunWidth is above 0, features are summed in runs of that many, which keeps the small terms.
  template <int64_t kRunWidth>
  __device__ __forceinline__ void sddmm(const Piece& piece) const {
    const Section others = section_of(view_.other), dots = section_of(view_.dots);
    const auto load_own = [&](int64_t first) {
      return load(section_of(view_.own, first), piece.exists(), static_cast<Index>(piece.line));
    };
    const Share own = load_own(0);
    for_each_entry(
        piece, [&](const Entry& entry) { return load(others, entry.exists, entry.partner); },
        [&](const Entry& entry, const Share& other) {
          A dot = team_.dot(own, other), earlier_runs = 0;
          for (int64_t first = kSectionWidth; Team::kTakesSections && first < view_.other.width;
               first += kSectionWidth) {
            if constexpr (kRunWidth > 0) {
              if (first % kRunWidth == 0) earlier_runs += dot, dot = 0;
            }
            dot += team_.dot(load_own(first),
                             load(section_of(view_.other, first), entry.exists, entry.partner));
          }
          if constexpr (kRunWidth > 0) dot += earlier_runs;
          if (entry.exists && team_.leads_subteam()) narrow(dot, *dots.at(entry.position));
        });
  }

  __device__ __forceinline__ void spmm(const Piece& piece) const {
    struct Term {
      Share features;
      T weight;  // as it is stored: widening it at once would wait for its load
    };
    for_each_section([&](int64_t first, int width) {
      const Section features = section_of(view_.features, first),
                    weights = section_of(view_.weights);
      Sum sum;
      for_each_entry(
          piece,
          [&](const Entry& entry) {
            Term term{load(features, entry.exists, entry.partner), {}};
            if (entry.exists) term.weight = *weights.at(entry.position);
            return term;
          },
          [&](const Entry&, const Term& term) {
            team_.add(sum, widen(term.weight), term.features);
          });
      team_.add_subteams(sum);
      finish(piece, sum, first, width);
    });
  }

  // Adds up the slots below `stretch`'s node, if it has one on this level of its line's tree.
  __device__ __forceinline__ void merge(int64_t stretch) const {
    const int64_t line = launch_.owners[stretch], step = launch_.merge_step,
                  reach = step * kMergeWidth;
    if (line < 0) return;
    const IndexArray& offsets = view_.shape.lines.offsets;
    const int64_t begin = ceil_div(offsets[line], kStretchEntries),
                  end = ceil_div(offsets[line + 1], kStretchEntries);
    if (((stretch - begin) & (reach - 1)) != 0 || (step > 1 && end - begin <= step)) return;
    const bool is_root = end - begin <= reach;
    const int count = static_cast<int>(ceil_div(smaller(stretch + reach, end) - stretch, step));
    const A* const slots = slot(stretch);
    const int64_t stride = step * view_.shape.heads * view_.sums.width;
    // Past the end the last slot repeats, so that loads need no condition and can go out together.
    const auto child = [&](int i) { return slots + (i < count ? i : count - 1) * stride; };
    for_each_section([&](int64_t first, int width) {
      Sum sum;
      for (int done = 0; done < count; done += kInFlight) {
        typename Team::template Share<A> parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k)
          parts[k] = team_.load(child(done + k) + first, width, true);
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (done + k < count) team_.add(sum, A{1}, parts[k]);
        }
      }
      team_.sync_subteam();  // the sum replaces the first child
      finish({line, 0, 0, is_root ? -1 : stretch}, sum, first, width);
    });
  }

 private:
  struct Entry {
    bool exists;
    Index partner, position;  // `position` is in the caller's order
  };

  // Up to kSectionWidth of this head's features, at every index of an operand.
  struct Section {
    char* base;
    Index stride;  // in bytes
    int width;

    __device__ __forceinline__ T* at(Index index) const {
      return reinterpret_cast<T*>(base + uint64_t{index} * stride);
    }
  };

  __device__ __forceinline__ T* head_of(const HeadOperand& operand) const {
    return static_cast<T*>(operand.data) + (batch_ * operand.batch + head_ * operand.head);
  }
  __device__ __forceinline__ Section section_of(const HeadOperand& operand,
                                                int64_t first = 0) const {
    return {pinned(reinterpret_cast<char*>(head_of(operand) + first)),
            static_cast<Index>(operand.index * sizeof(T)),
            static_cast<int>(smaller(operand.width - first, kSectionWidth))};
  }
  __device__ __forceinline__ Share load(const Section& section, bool exists, Index index) const {
    return team_.load(section.at(index), section.width, exists);
  }
  __device__ __forceinline__ A* slot(int64_t stretch) const {
    return static_cast<A*>(launch_.slots) +
           ((batch_ * launch_.stretches + stretch) * view_.shape.heads + head_) * view_.sums.width;
  }

  // Calls `use(entry, fetch(entry))`, with kInFlight fetches under way at a time. An entry with an
  // index out of range is treated as one that does not exist, and then trips an assertion.
  template <class Fetch, class Use>
  __device__ __forceinline__ void for_each_entry(const Piece& piece, Fetch fetch, Use use) const {
    const Lines& lines = view_.shape.lines;
    const int count = static_cast<int>(piece.end - piece.begin), step = team_.subteams();
    const auto begin = static_cast<Index>(piece.begin);
    bool valid = true;
    for (int first = team_.subteam(); __any_sync(kFullWarp, first < count);
         first += kInFlight * step) {
      Entry entries[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const Index at = begin + (first + k * step);
        const bool exists = first + k * step < count;
        const Index partner = Team::index_at(lines.partners, at, exists);
        const Index position =
            lines.order.data != nullptr ? Team::index_at(lines.order, at, exists) : at;
        const bool inside = (partner < static_cast<Index>(lines.partner_count)) &
                            (position < static_cast<Index>(lines.entries));
        valid &= inside | !exists;
        entries[k] = {static_cast<bool>(exists & inside), partner, position};
      }
      decltype(fetch(entries[0])) fetched[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) fetched[k] = fetch(entries[k]);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) use(entries[k], fetched[k]);
    }
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }

  // Calls `visit(first feature, width)` for each section of spmm's result.
  template <class Visitor>
  __device__ __forceinline__ void for_each_section(Visitor visit) const {
    const int64_t width = view_.sums.width;
    int64_t first = 0;
    do {
      visit(first, static_cast<int>(smaller(width - first, kSectionWidth)));
    } while (Team::kTakesSections && (first += kSectionWidth) < width);
  }

  // A whole line's sum goes to the result, and a heavy line's piece to its slot.
  __device__ __forceinline__ void finish(const Piece& piece, const Sum& sum, int64_t first,
                                         int width) const {
    if (!piece.exists() || team_.subteam() != 0) return;
    if (piece.stretch >= 0) return team_.store_partial(slot(piece.stretch) + first, sum, width);
    team_.store(head_of(view_.sums) + piece.line * view_.sums.index + first, sum, width);
  }

  const Launch<View>& launch_;
  const View& view_;
  const Team& team_;
  const int64_t batch_, head_;
};

}  // namespace gradops::cuda::products
