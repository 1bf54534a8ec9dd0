#include "ops/framework/cards.h"

#include <torch/library.h>

#ifdef GRADOPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <atomic>
#include <mutex>
#endif

namespace gradops {

const cuda::Card& card_of([[maybe_unused]] c10::Device device) {
#ifdef GRADOPS_WITH_CUDA
  struct Answer {
    std::mutex asking;
    std::atomic<bool> is_known{false};
    cuda::Card card;
  };
  static std::array<Answer, C10_COMPILE_TIME_MAX_GPUS> answers;
  Answer& answer = answers.at(device.index());
  // Not std::call_once, which hangs after an exception with some versions of glibc.
  if (!answer.is_known) {
    const std::lock_guard<std::mutex> lock(answer.asking);
    const c10::cuda::CUDAGuard guard(device);
    if (!answer.is_known) answer.card = cuda::ask_card();
    answer.is_known = true;
  }
  return answer.card;
#else
  static const cuda::Card kUnserved;
  return kUnserved;
#endif
}

bool stands_in_on(c10::Device device) {
  if (!device.is_cuda()) return device.is_cpu();
  if (card_of(device).is_served()) return true;
  TORCH_WARN_ONCE("torch_gradops has no code for the GPU ", device,
                  ", so PyTorch's and PyG's own code runs there. See `python -m torch_gradops`");
  return false;
}

bool is_capturing() {
#ifdef GRADOPS_WITH_CUDA
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
#else
  return false;
#endif
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_stands_in_on(Device device) -> bool", stands_in_on);
  library.def("_card(int index) -> Dict(str, int)", [](int64_t index) {
    const cuda::Card& card = card_of({c10::kCUDA, static_cast<c10::DeviceIndex>(index)});
    c10::Dict<std::string, int64_t> facts;
    facts.insert("built_for", card.built_for);
    facts.insert("cluster_blocks", card.cluster_blocks);
    facts.insert("shared_bytes", card.shared_bytes);
    facts.insert("l2_bytes", card.l2_bytes);
    return facts;
  });
}

}  // namespace gradops
