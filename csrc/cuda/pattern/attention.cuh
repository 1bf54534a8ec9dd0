// Which variants of the attention kernels are built for one element type, and which serves a call.
#pragma once

#include "cuda/pattern/attention_launch.cuh"

namespace gradops::cuda {

enum AttentionPass : uint8_t { kForward, kByRows, kByColumns };

// The kernels wait on memory, so they want as many warps as fit without spilling registers, and
// only then more entries to a step.
struct Occupancy {
  int step, blocks;
};

template <class Layout, class Score>
constexpr Occupancy occupancy_of(Extras extras, AttentionPass pass) {
  using T = typename Layout::Element;
  constexpr int kPackedWords = Layout::kGeneral ? 8 : Layout::kFeatures * sizeof(T) / 4;
  if (sizeof(T) == 8) return {1, 2};
  if (Layout::kFeatures > 16) return {1, 2};
  if (Layout::kFeatures == 16 && Layout::kLanes == kWarp)
    return Score::kHasFeatures ? Occupancy{1, 3} : Occupancy{2, 4};
  if (kPackedWords == 8 && !Score::kHasFeatures && Layout::kLanes != 0) {
    const bool needs_more = extras != kNoExtras && (sizeof(T) == 4 || pass == kByColumns);
    return {2, (sizeof(T) == 2 ? 5 : 8) - needs_more};
  }
  if (kPackedWords == 8) return {extras >= kVectors ? 1 : 2, extras >= kVectors ? 3 : 4};
  if (extras >= kVectors) return {2, sizeof(T) == 2 ? 4 : 5};

  // Measured on an H100, by score and pass, for 16-bit elements and for float32.
  constexpr Occupancy kPlain[2][3][3] = {
      {{{3, 7}, {2, 7}, {2, 7}}, {{4, 8}, {4, 6}, {2, 8}}, {{2, 6}, {2, 5}, {2, 4}}},
      {{{3, 8}, {3, 7}, {2, 8}}, {{4, 9}, {4, 8}, {2, 10}}, {{2, 9}, {2, 8}, {2, 6}}}};
  const int score = Score::kIsProduct ? 0 : Score::kHasAtt ? 2 : 1;
  Occupancy chosen = kPlain[sizeof(T) == 4][score][pass];
  if (Layout::kLeastLanes == 1) {
    // Narrow heads have too few tasks to fill the device, and no tensor cores to save registers.
    const bool deep = pass != kByColumns && extras == kNoExtras && !Score::kHasAtt;
    chosen = {deep ? 4 : 2, chosen.blocks - (sizeof(T) == 2 ? 2 : 1) -
                                (deep && pass == kByRows && sizeof(T) == 2)};
  } else if (Layout::kLanes == 0 && pass == kByRows) {
    --chosen.blocks;
  }
  if (extras != kNoExtras && chosen.step == 3) {
    chosen.step = 2;
  } else if (extras != kNoExtras) {
    --chosen.blocks;
  }
  return {chosen.step, static_cast<int>(larger(chosen.blocks - (extras == kAllButVectors), 4))};
}

template <class HeadLayout, class Policy, Extras kHandled, AttentionPass kPass>
struct AttentionVariant {
  using Layout = HeadLayout;
  using Score = Policy;
  static constexpr Extras kExtras = Score::kTakesEdges ? kHandled : Extras(kHandled & ~kVectors);
  static constexpr int kStep = occupancy_of<Layout, Score>(kExtras, kPass).step,
                       kBlocks = occupancy_of<Layout, Score>(kExtras, kPass).blocks;
};

// Calls `visit(layout, extras)` for the leanest variant that meets `needs`. Each variant adds to
// the build, so only common calls have one of their own.
template <class T, class Score, class Visitor>
void with_attention_variant(const Needs& needs, Visitor visit) {
  const auto among = [&](auto layout, auto... choices) {
    const auto serves = [&](Extras extras) {
      return extras >= kAllButVectors ? (needs.extras & ~extras) == 0 : needs.extras == extras;
    };
    return (... || (serves(choices) && (visit(layout, choices), true)));
  };
  constexpr std::integral_constant<Extras, kNoExtras> none;
  constexpr std::integral_constant<Extras, kDropout> dropout;
  constexpr std::integral_constant<Extras, Score::kSumsCol ? kDropout : kBias> bias;
  constexpr std::integral_constant<Extras, kAllButVectors> most;
  constexpr std::integral_constant<Extras, Score::kTakesEdges ? kAllExtras : kAllButVectors> all;

  if constexpr (sizeof(T) < 8) {
    constexpr int N = kPackSize<T>;
    const int64_t padded = needs.wide_indices ? 0 : power_of_two_above(needs.width);
    if (needs.width > kMostUsualHeadWidth) {
      if (padded == 4 * 4 * kWarp && needs.misalignment % 4 == 0) {
        among(HeadLayout<T, 4, 4, kWarp, true>{}, all);
      } else {
        among(HeadLayout<T, 1, kMostHeadWidth / kWarp, kWarp, true>{}, all);
      }
      return;
    }
    if (padded > 0 && padded <= kWarp * N && needs.misalignment % N == 0) {
      // Every lane repeats an entry's softmax, so scores that leave registers free take fewer
      // lanes.
      constexpr int kPacks = !Score::kHasFeatures || (Score::kSumsCol && sizeof(T) == 4) ? 2 : 1;
      using Usual = HeadLayout<T, N, kPacks, 32 / N / kPacks, true>;
      if (padded == 32 && among(Usual{}, none, dropout, bias)) return;
      if constexpr (Score::kIsProduct) {
        if (padded == 32 && among(Usual{}, most)) return;
        if (padded == 64 && among(HeadLayout<T, N, 1, 64 / N, true>{}, none)) return;
        if (padded == 128 && among(HeadLayout<T, N, 1, 128 / N, true>{}, none)) return;
      }
      if (padded < 4 * N && among(HeadLayout<T, N, 1, 1>{}, none, dropout, most)) return;
      among(HeadLayout<T, N, 1, 4>{}, none, most, all);
      return;
    }
    if (padded > 0 && needs.misalignment % 4 == 0) {
      if constexpr (Score::kIsProduct && sizeof(T) == 2) {
        if (padded == 32 && among(HeadLayout<T, 4, 2, 4, true>{}, none)) return;
      }
      among(HeadLayout<T, 4, 2, 4>{}, most, all);
      return;
    }
  }
  among(HeadLayout<T, 1, kMostUsualHeadWidth / kWarp, 1>{}, all);
}

template <class T, class View>
void run_attention(const View& view, const AttentionLaunch& arguments, Context& context) {
  with_score(view.problem.score, [&](auto score) {
    with_attention_variant<T, decltype(score)>(Needs(view), [&](auto layout, auto extras) {
      using Layout = decltype(layout);
      using Score = decltype(score);
      constexpr Extras kHandled = decltype(extras)::value;
      if constexpr (std::is_same_v<View, AttentionView>) {
        run_forward<AttentionVariant<Layout, Score, kHandled, kForward>>(view, arguments, context);
      } else {
        run_backward<AttentionVariant<Layout, Score, kHandled, kByRows>,
                     AttentionVariant<Layout, Score, kHandled, kByColumns>>(view, arguments,
                                                                            context);
      }
    });
  });
}

// These types have a source file each, so that they build in parallel.
#define GRADOPS_ATTENTION_OF(linkage, T)                                                          \
  linkage template void run_attention<T>(const AttentionView&, const AttentionLaunch&, Context&); \
  linkage template void run_attention<T>(const AttentionGradView&, const AttentionLaunch&, Context&)
GRADOPS_ATTENTION_OF(extern, Float16);
GRADOPS_ATTENTION_OF(extern, BFloat16);
GRADOPS_ATTENTION_OF(extern, float);

}  // namespace gradops::cuda
