// A pattern that is dense in blocks, as strips of neighbouring lines. Each strip lists the partners
// that any of its lines has, so the GPU's tensor cores can treat it as a small dense matrix.
#pragma once

#include "core/pattern/attention.h"

namespace gradops {

// The lines in a strip, and the partners that one matrix multiplication takes.
constexpr int kStripLines = 16, kStripStep = 16;

struct alignas(8) StripPartner {
  uint32_t partner;
  uint32_t lines;  // bit i: line i of the strip has this partner. 0 pads the list to whole steps.
};

struct alignas(8) StripSpan {
  uint32_t first, count;
};

enum class Suits : uint8_t { kNo, kYes, kAskDevice };

struct StripPlan {
  Suits suits = Suits::kNo;
  int64_t strips = 0, room = 0;
  uint64_t most_cells = 0;  // of all the strips' matrices, for a pattern that suits them
  char* memory = nullptr;   // on the device

  GRADOPS_INLINE uint64_t* cells() const { return reinterpret_cast<uint64_t*>(memory); }
  // [room]
  GRADOPS_INLINE StripPartner* partners() const {
    return reinterpret_cast<StripPartner*>(cells() + 2);
  }
  // [strips]
  GRADOPS_INLINE StripSpan* spans() const {
    return reinterpret_cast<StripSpan*>(partners() + room);
  }
  size_t bytes() const {
    return 2 * sizeof(uint64_t) + room * sizeof(StripPartner) + strips * sizeof(StripSpan);
  }

  // For device code.
  GRADOPS_INLINE bool is_chosen() const {
    return suits == Suits::kAskDevice ? *cells() <= most_cells : suits == Suits::kYes;
  }
};

// Fills in `plan.memory`.
struct StripPlanView {
  Lines lines;
  StripPlan plan;
};

// An AttentionView or AttentionGradView that runs by strips if both plans suit them. The forward
// pass gives the rows' plan as `columns` too.
template <class View>
struct WithStrips {
  View view;
  StripPlan rows, columns;
};

}  // namespace gradops
