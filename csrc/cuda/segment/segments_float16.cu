#include "cuda/segment/tiles.cuh"

namespace gradops::cuda {

template void run_tiles<Float16>(const SegmentView& view, Context& context);

}  // namespace gradops::cuda
