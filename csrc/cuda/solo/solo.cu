// The kernel of solo tiles: one launch, and no memory but the operands'.
#include "core/slice/registry.h"
#include "core/slice/trace.h"
#include "cuda/common/merge.cuh"
#include "cuda/segment/segment_chunk.cuh"
#include "cuda/segment/segment_scan.cuh"
#include "cuda/solo/solo_groups.cuh"
#include "cuda/solo/solo_values.cuh"

namespace gradops::cuda {
namespace {

// A chunk's shape, for values that are widened and in registers.
template <class V>
struct InRegisters {
  using Element = V;
  static constexpr bool kOneHead = true;
  static constexpr int kReadSize = 1, kReadEntries = 1, kHeads = 1;
  static constexpr int kReads = kSoloChunk, kEntries = kSoloChunk;
};

// The partials that each warp leaves for the others, with one for each head.
enum PartKind : uint8_t {
  kLeadingPart,   // its band up to the first start, and later that group's total
  kTrailingPart,  // its band from the last start on, and later that group's total
  kEdgePart,      // its share of the tile's first group, and then of the last
  kPartKinds = kEdgePart + 2,
};

// The parts follow, and then a byte for each entry.
struct alignas(16) SoloHeader {
  EntryRange edges[2];
  bool has_start[kWarp];
};

template <class F, class T, bool kLean>
class SoloTile {
  using V = typename F::Value;
  using State = HeadPartials<F, 1>;
  using Places = ChunkPlaces<T, kLean>;

 public:
  static size_t shared_bytes(const SoloPlan& plan) {
    return sizeof(SoloHeader) +
           (kPartKinds * plan.threads / kWarp << plan.lane_bits) * sizeof(State) +
           plan.tile_entries;
  }

  __device__ __forceinline__ explicit SoloTile(const SoloPlan& plan)
      : plan_(plan),
        header_(*pinned_shared(shared_memory<SoloHeader>())),
        groups_(plan, reinterpret_cast<uint8_t*>(parts(0, warps())), header_.edges) {}

  __device__ __forceinline__ void process() const {
    const int own = threadIdx.x >> lane_bits(), warp = warp_index();
    int first_entry = groups_.first_entry() + own * kSoloChunk;
    const Inputs inputs = load(places_of(first_entry));
    groups_.find();
    // The two sides begin with opposite warps, so that two short groups are read at the same time.
    const EntryRange left = groups_.edge_group(0), right = groups_.edge_group(1);
    const bool is_one_group = left.begin == right.begin;
    const auto reduce_side = [&](int side) {
      const int rank = side == 0 ? warp : warps() - 1 - warp;
      reduce_edge_group(side == 0 ? left : right, rank, parts(kEdgePart + side, rank));
    };
#pragma unroll(kLean ? 2 : 1)
    for (int side = 0; side < 2; ++side) {
      if (side == 0 || !is_one_group) reduce_side(side);
    }

    V a[kSoloChunk], b[kSoloChunk];
#pragma unroll
    for (int k = 0; k < kSoloChunk; ++k) a[k] = inputs.a.get(k), b[k] = inputs.b.get(k);
    Chunk<F, InRegisters<V>> chunk(a, b, 1, groups_.starts_of(own));
    const auto scan = BandScan<State>::of(chunk, groups_.starts_of(own), lanes());
    scan.summarize(parts(kLeadingPart, warp), parts(kTrailingPart, warp), header_.has_start[warp]);
    __syncthreads();
#pragma unroll 1
    for (int column = warp; column < lanes(); column += warps()) scan_bands(column, is_one_group);
    __syncthreads();

    const auto [first, last] =
        scan.totals(parts(kLeadingPart, warp)[column()], parts(kTrailingPart, warp)[column()]);
    chunk.map(first, last, plan_.options);
    forget(first_entry);
    if (kLean || head() < plan_.heads) places_of(first_entry).store(plan_.result, a);
  }

 private:
  struct Inputs {
    StoredChunk<T> a, b;
  };

  __device__ __forceinline__ int lane_bits() const { return kLean ? 0 : plan_.lane_bits; }
  __device__ __forceinline__ int lanes() const { return 1 << lane_bits(); }
  __device__ __forceinline__ int warps() const { return blockDim.x / kWarp; }
  __device__ __forceinline__ int column() const { return threadIdx.x & (lanes() - 1); }
  __device__ __forceinline__ int head() const { return blockIdx.y * kWarp + column(); }
  __device__ __forceinline__ State* parts(int kind, int warp) const {
    return reinterpret_cast<State*>(&header_ + 1) + ((warp * kPartKinds + kind) << lane_bits());
  }

  // Spare lanes repeat the last head, and write nothing.
  __device__ __forceinline__ Places places_of(int first) const {
    return {plan_, first, min(head(), plan_.heads - 1)};
  }
  __device__ __forceinline__ Inputs load(const Places& places) const {
    return {places.load(plan_.a), F::kInputs == 2 ? places.load(plan_.b) : StoredChunk<T>{}};
  }

  // Every tile of the group adds the same terms in the same order.
  __device__ __forceinline__ void reduce_edge_group(EntryRange group, int warp, State* part) const {
    const int band = (group.begin & -kSoloChunk) + (warp * kWarp * kSoloChunk >> lane_bits());
    State total = State::empty();
    if (band < group.end) {
#pragma unroll 1
      for (int first = band + (lane_index() >> lane_bits()) * kSoloChunk; first < group.end;
           first += plan_.tile_entries) {
        add_chunk(total.of[0], load(places_of(first)), group.begin - first, group.end - first);
      }
      team_merge(total.of, Team::in_warp(lanes()), nullptr);
    }
    if (lane_index() < lanes()) part[column()] = total;
  }

  static __device__ __forceinline__ void add_chunk(Partial<F>& total, const Inputs& inputs,
                                                   int from, int to) {
    uint32_t inside = (~0U << max(from, 0)) & ~(~0U << min(to, kSoloChunk));
    const auto for_each = [&](auto visit) {
      forget(inside);
#pragma unroll
      for (int k = 0; k < kSoloChunk; ++k) {
        if ((inside & 1U << k) != 0) visit(inputs.a.get(k), inputs.b.get(k));
      }
    };
    Partial<F> part{total.reference, 0};
    for_each([&](V a, V b) { part.preview(a, b); });
    for_each([&](V a, V b) { part.add(a, b); });
    if constexpr (Partial<F>::kTracksMax) total.raise_max(part.reference);
    total.sum += part.sum;
  }

  // One warp turns the bands' parts of one head into totals, with a lane for each band.
  __device__ __forceinline__ void scan_bands(int column, bool is_one_group) const {
    const int band = lane_index();
    const bool exists = band < warps();
    const auto part = [&](int kind) { return exists ? parts(kind, band)[column] : State::empty(); };
    HeadPartials<F, 2> edges{part(kEdgePart).of[0], part(kEdgePart + (is_one_group ? 0 : 1)).of[0]};
    const BandScan<State> scan(part(kLeadingPart), part(kTrailingPart),
                               exists && header_.has_start[band], 1);
    team_merge(edges.of, Team::in_warp(1), nullptr);
    const auto [first, last] = scan.totals({edges.of[0]}, {edges.of[1]});
    if (exists)
      parts(kLeadingPart, band)[column] = first, parts(kTrailingPart, band)[column] = last;
  }

  const SoloPlan& plan_;
  SoloHeader& header_;
  const TileGroups<kLean> groups_;
};

template <class F, class T, bool kLean>
__global__ void __launch_bounds__(most_solo_threads(sizeof(T)))
    solo_kernel(const __grid_constant__ SoloPlan plan) {
  SoloTile<F, T, kLean>(plan).process();
}

}  // namespace

bool try_solo_tiles(const SegmentView& view, Context& context) {
  const std::optional<SoloPlan> plan = plan_solo_tiles(view, context);
  if (!plan) return false;
  with_dtype(view.values.input_type, [&](auto element) {
    using T = decltype(element);
    with_formula<kOnSegments, Math<T>>(view.values.formula, [&](auto formula) {
      using F = decltype(formula);
      Grid grid{plan->tiles, plan->threads, SoloTile<F, T, false>::shared_bytes(*plan)};
      grid.blocks_y = ceil_div(plan->heads, kWarp);
      grid.blocks_z = view.values.outer;
      // Float64 has only the general kernel.
      launch(plan->is_lean() ? solo_kernel<F, T, sizeof(T) < 8> : solo_kernel<F, T, false>, grid,
             context, *plan);
    });
  });
  if (segment_trace.on) {
    segment_trace.facts = {{"solo", 1},
                           {"tile_entries", plan->tile_entries},
                           {"band_entries", kWarp * kSoloChunk >> plan->lane_bits},
                           {"chunk_entries", kSoloChunk},
                           {"aligned", plan->in_packs}};
  }
  return true;
}

}  // namespace gradops::cuda
