#include "cuda/segment/tiles.cuh"

namespace gradops::cuda {

template void run_tiles<double>(const SegmentView& view, Context& context);

}  // namespace gradops::cuda
