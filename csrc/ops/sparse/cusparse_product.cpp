#include "ops/sparse/cusparse_product.h"

#ifdef GRADOPS_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>

#include "ops/attention/seal.h"
#endif

namespace gradops {
namespace {

bool takes_any_size = false;

// For testing cuSPARSE on small products. Not safe while other calls run.
void force_cusparse(bool on) { takes_any_size = on; }

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_force_cusparse(bool on) -> ()", force_cusparse);
}

#ifdef GRADOPS_WITH_CUDA
namespace {

void require(cusparseStatus_t status) {
  TORCH_CHECK(status == CUSPARSE_STATUS_SUCCESS,
              "torch_gradops: cuSPARSE error: ", cusparseGetErrorString(status));
}

// Only SpMV. In CUDA 13.0 even SpMM's "deterministic" algorithm varies on rows that are long, and
// loses their small terms.
bool suits_cusparse(const SpmmView& view) {
  const Lines& lines = view.shape.lines;
  // Weights in another order would have to be gathered first.
  if (view.shape.batches > 1 || view.shape.heads > 1 || size_of(view.shape.type) < 4 ||
      lines.order.data != nullptr || view.sums.width != 1) {
    return false;
  }
  // The engine is faster on fewer entries, or on shorter rows.
  constexpr int64_t kLeastEntries = 1 << 18, kLeastMeanLength = 8;
  if (lines.entries < (takes_any_size ? 1 : larger(kLeastEntries, lines.count * kLeastMeanLength)))
    return false;
  // With room to spare for cuSPARSE's own 32-bit sums of extents.
  constexpr int64_t kMostElements = 1 << 30;
  if (larger(lines.entries, larger(lines.count, lines.partner_count)) > kMostElements) return false;
  // cuSPARSE refuses more entries than rows × columns, which repeated pairs can make.
  if (lines.entries > lines.count * lines.partner_count) return false;
  uintptr_t addresses = 0;
  for (const void* data : std::initializer_list<const void*>{
           lines.offsets.data, lines.partners.data, view.weights.data, view.features.data})
    addresses |= reinterpret_cast<uintptr_t>(data);
  return addresses % 16 == 0 && view.weights.index == 1 && view.features.index == 1 &&
         view.sums.index == 1 && lines.offsets.wide == lines.partners.wide;
}

// Returns a handle that is set to the current stream. Making a thread's first handle may allocate,
// which graph capture forbids unless its mode is relaxed.
cusparseHandle_t current_handle() {
  const c10::cuda::CUDAStreamCaptureModeGuard beside_capture(cudaStreamCaptureModeRelaxed);
  return at::cuda::getCurrentCUDASparseHandle();
}

using SparseDescriptor = std::unique_ptr<cusparseSpMatDescr, decltype(&cusparseDestroySpMat)>;

// cuSPARSE notes in `space` how it will cut the rows.
struct PreparedMatrix {
  PreparedMatrix(const SpmmView& view, cudaDataType type)
      : type(type), columns(view.shape.lines.partner_count) {
    const Lines& lines = view.shape.lines;
    const cusparseIndexType_t index = lines.partners.wide ? CUSPARSE_INDEX_64I : CUSPARSE_INDEX_32I;
    cusparseSpMatDescr_t made = nullptr;
    require(cusparseCreateCsr(&made, lines.count, lines.partner_count, lines.entries,
                              const_cast<void*>(lines.offsets.data),
                              const_cast<void*>(lines.partners.data), view.weights.data, index,
                              index, CUSPARSE_INDEX_BASE_ZERO, type));
    matrix.reset(made);
  }

  // Only on the stream that prepared the matrix is the check of its indices sure to come first.
  bool serves(const SpmmView& view, cudaDataType other_type) const {
    return type == other_type && columns == view.shape.lines.partner_count &&
           stream == c10::cuda::getCurrentCUDAStream();
  }

  const cudaDataType type;
  const int64_t columns;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  SparseDescriptor matrix{nullptr, cusparseDestroySpMat};
  c10::DataPtr space;
};

// With a beta of 0, cuSPARSE does not read the result.
template <class T>
void multiply(const Pattern& pattern, const SpmmView& view, cudaDataType type) {
  const Lines& lines = view.shape.lines;
  const T alpha = 1, beta = 0;
  const auto describe = [&](const HeadOperand& operand, int64_t length) {
    cusparseDnVecDescr_t vector = nullptr;
    require(cusparseCreateDnVec(&vector, length, operand.data, type));
    return std::unique_ptr<cusparseDnVecDescr, decltype(&cusparseDestroyDnVec)>(
        vector, cusparseDestroyDnVec);
  };
  const auto x = describe(view.features, lines.partner_count), y = describe(view.sums, lines.count);
  const auto call = [&, handle = current_handle()](auto function, PreparedMatrix& of, auto* last) {
    require(function(handle, CUSPARSE_OPERATION_NON_TRANSPOSE, &alpha, of.matrix.get(), x.get(),
                     &beta, y.get(), type, CUSPARSE_SPMV_CSR_ALG2, last));
  };
  SealedSlot slot(SealedSlot::kCusparseMatrix, pattern.offsets(), pattern.partners());
  auto* prepared = slot.find<PreparedMatrix>();
  std::shared_ptr<PreparedMatrix> fresh;
  if (prepared == nullptr || !prepared->serves(view, type)) {
    // cuSPARSE trusts its indices.
    run_on(pattern.offsets().device(), LineCheckView{lines});
    fresh = std::make_shared<PreparedMatrix>(view, type);
    size_t bytes = 0;
    call(cusparseSpMV_bufferSize, *fresh, &bytes);
    fresh->space = c10::cuda::CUDACachingAllocator::get()->allocate(std::max<size_t>(bytes, 1));
    // This call came with CUDA 12.4. Without it, cuSPARSE cuts the rows anew for each product.
#if CUSPARSE_VERSION >= 12300
    call(cusparseSpMV_preprocess, *fresh, fresh->space.get());
#endif
    if (slot.may_keep()) slot.keep(fresh);
    prepared = fresh.get();
  }
  require(cusparseSpMatSetValues(prepared->matrix.get(), view.weights.data));
  call(cusparseSpMV, *prepared, prepared->space.get());
}

}  // namespace

bool run_in_cusparse(const Pattern& pattern, const SpmmView& view) {
  if (!pattern.offsets().is_cuda() || !suits_cusparse(view)) return false;
  const c10::cuda::CUDAGuard guard(pattern.offsets().device());
  if (view.shape.type == Dtype::kFloat64) {
    multiply<double>(pattern, view, CUDA_R_64F);
  } else {
    multiply<float>(pattern, view, CUDA_R_32F);
  }
  return true;
}
#else
bool run_in_cusparse(const Pattern&, const SpmmView&) { return false; }
#endif

}  // namespace gradops
