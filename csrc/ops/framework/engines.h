// Hands a view to the engine of a device.
#pragma once

#include <c10/core/Device.h>

#include "core/index/comparison.h"
#include "core/index/line_check.h"
#include "core/index/match.h"
#include "core/layer/edge_dots.h"
#include "core/layer/maps.h"
#include "core/layer/scaling.h"
#include "core/pattern/attention.h"
#include "core/pattern/products.h"
#include "core/slice/views.h"

namespace gradops {

// In core/pattern/messages.h.
struct AggregateView;
struct AggregateGradView;
// In core/slice/norm_formulas.h and core/block/.
struct NormView;
struct NormGradView;
struct GateView;
struct RotaryView;

void run_on(c10::Device device, const SliceView& view);
void run_on(c10::Device device, const SegmentView& view);
void run_on(c10::Device device, const MatrixVectorView& view);
void run_on(c10::Device device, const KeyView& view);
void run_on(c10::Device device, const SortView& view);
void run_on(c10::Device device, const MatchView& view);
void run_on(c10::Device device, const SddmmView& view);
void run_on(c10::Device device, const SpmmView& view);
void run_on(c10::Device device, const DropoutFactorsView& view);
void run_on(c10::Device device, const AttentionView& view);
void run_on(c10::Device device, const AttentionGradView& view);
void run_on(c10::Device device, const AggregateView& view);
void run_on(c10::Device device, const AggregateGradView& view);
void run_on(c10::Device device, const NormView& view);
void run_on(c10::Device device, const NormGradView& view);
void run_on(c10::Device device, const GateView& view);
void run_on(c10::Device device, const RotaryView& view);
// For CUDA alone.
void run_on(c10::Device device, const PlanView& view);
void run_on(c10::Device device, const LineCheckView& view);
void run_on(c10::Device device, const ComparisonView& view);
void run_on(c10::Device device, const StackView& view);
void run_on(c10::Device device, const UnfoldView& view);
void run_on(c10::Device device, const EdgeDotsView& view);
void run_on(c10::Device device, const ScalingView& view);

// Whether the slice engine takes 16-bit per-slice inputs, and converts between 16 and 32 bits.
bool mixes_dtypes(c10::Device device);

}  // namespace gradops
