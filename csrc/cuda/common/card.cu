#include "cuda/common/card.h"
#include "cuda/common/device.cuh"

namespace gradops::cuda {
namespace {

// All kernels are built for the same architectures, so this empty one is queried in their place.
__global__ void probe_kernel() {}

int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// Either no code fits the card, or the driver can't or may not compile the PTX that does.
bool means_no_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorSymbolNotFound || status == cudaErrorUnsupportedPtxVersion ||
         status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled;
}

int architecture_of(const void* kernel) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (means_no_code(status)) {
    cudaGetLastError();
    return 0;
  }
  check(status);
  return attributes.ptxVersion;
}

// Not found from a cluster's occupancy, which may be above 0 for a cluster too large to launch.
int largest_cluster(const void* kernel) {
  // The grid only has to be a multiple of every possible cluster size.
  constexpr int kBlocks = 64, kLargestKnown = 16;
  const cudaLaunchConfig_t config{dim3(kBlocks), dim3(kWarp)};
  int blocks = 0;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  if (cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config) == cudaSuccess)
    return std::max(blocks, 1);
  // Each launch still asks whether its cluster fits.
  cudaGetLastError();
  return kLargestKnown;
}

}  // namespace

Card ask_card() {
  const auto* kernel = reinterpret_cast<const void*>(probe_kernel);
  Card card;
  card.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  card.l2_bytes = attribute(cudaDevAttrL2CacheSize);
  card.multiprocessor_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card.shared_bytes =
      std::min(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), kMostSharedBytes);
  card.built_for = architecture_of(kernel);
  if (card.built_for >= 90) card.cluster_blocks = largest_cluster(kernel);
  return card;
}

}  // namespace gradops::cuda
