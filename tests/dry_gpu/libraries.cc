// Stand-ins for cuBLAS and cuDNN. Each declares only the leading parameters that it uses, so the
// libraries' headers must not be included. A handle points to its stream, and 0 means success.
#include <algorithm>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/memory.h"
#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {
namespace {

using Handle = cudaStream_t*;
using Any = const void*;

// The value of CUBLAS_STATUS_EXECUTION_FAILED.
constexpr int kFailed = 13;

int Run(cudaStream_t stream, std::initializer_list<Any> tensors = {}) {
  const Lock lock;
  for (const Any tensor : tensors) CheckOnDevice(tensor, 1, "cuBLAS");
  return Launch(StreamOf(stream)) == cudaSuccess ? 0 : kFailed;
}

int Create(Handle* handle) {
  const Lock lock;
  CheckNoCapture("making a library's handle");
  *handle = new cudaStream_t();
  return 0;
}

template <typename Value>
int Give(Value* place, std::type_identity_t<Value> value) {
  *place = value;
  return 0;
}

// Any of cuDNN's backend descriptors. Engine 0 is the preferred one.
struct Descriptor {
  int64_t engine = 0;
};

// These are values of cudnnBackendAttributeName_t.
constexpr int kHeuristicResults = 202;
constexpr int kPlanEngineConfig = 401;
constexpr int kPlanWorkspaceSize = 402;

}  // namespace

// NOLINTBEGIN(readability-named-parameter)
STAND_IN int cublasCreate_v2(Handle* handle) { return Create(handle); }
STAND_IN int cublasSetStream_v2(Handle handle, cudaStream_t stream) { return Give(handle, stream); }
STAND_IN int cublasGetMathMode(Handle, int* mode) { return Give(mode, 0); }
STAND_IN int cublasGetPointerMode_v2(Handle, int* mode) { return Give(mode, 0); }

#define PRODUCTS(T)                                                                               \
  STAND_IN int cublas##T##gemm_v2(Handle handle, int, int, int, int, int, Any, Any a, int, Any b, \
                                  int, Any, Any c) {                                              \
    return Run(*handle, {a, b, c});                                                               \
  }                                                                                               \
  STAND_IN int cublas##T##gemmStridedBatched(Handle handle, int, int, int, int, int, Any, Any a,  \
                                             int, int64_t, Any b, int, int64_t, Any, Any c) {     \
    return Run(*handle, {a, b, c});                                                               \
  }                                                                                               \
  STAND_IN int cublas##T##gemv_v2(Handle handle, int, int, int, Any, Any a, int, Any x, int, Any, \
                                  Any y) {                                                        \
    return Run(*handle, {a, x, y});                                                               \
  }
PRODUCTS(S)
PRODUCTS(D)

STAND_IN int cublasGemmEx(Handle handle, int, int, int, int, int, Any, Any a, int, int, Any b, int,
                          int, Any, Any c) {
  return Run(*handle, {a, b, c});
}

STAND_IN int cublasGemmStridedBatchedEx(Handle handle, int, int, int, int, int, Any, Any a, int,
                                        int, int64_t, Any b, int, int, int64_t, Any, Any c) {
  return Run(*handle, {a, b, c});
}

STAND_IN int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any,
                                            int* found) {
  return Give(found, 1);
}

STAND_IN int cublasLtMatmul(Any, Any, Any, Any a, Any, Any b, Any, Any, Any, Any, Any d, Any, Any,
                            Any, size_t, cudaStream_t stream) {
  return Run(stream, {a, b, d});
}

STAND_IN int cudnnCreate(Handle* handle) { return Create(handle); }
STAND_IN int cudnnSetStream(Handle handle, cudaStream_t stream) { return Give(handle, stream); }

STAND_IN int cudnnBatchNormalizationForwardInference(Handle handle) { return Run(*handle); }
STAND_IN int cudnnBatchNormalizationForwardTrainingEx(Handle handle) { return Run(*handle); }
STAND_IN int cudnnBatchNormalizationBackwardEx(Handle handle) { return Run(*handle); }
STAND_IN int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, int, int, Any, Any, Any,
                                                                      Any, Any, size_t* bytes) {
  return Give(bytes, 0);
}
STAND_IN int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, int, int, Any, Any, Any, Any,
                                                               Any, Any, Any, size_t* bytes) {
  return Give(bytes, 0);
}
STAND_IN int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, int, int, Any, Any,
                                                                  size_t* bytes) {
  return Give(bytes, 0);
}

STAND_IN int cudnnBackendCreateDescriptor(int, Descriptor** descriptor) {
  return Give(descriptor, new Descriptor);
}

STAND_IN int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

STAND_IN int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int, int64_t, Any values) {
  if (name == kPlanEngineConfig) *descriptor = **static_cast<Descriptor* const*>(values);
  return 0;
}

STAND_IN int cudnnBackendGetAttribute(const Descriptor* descriptor, int name, int, int64_t room,
                                      int64_t* count, void* values) {
  if (count != nullptr) *count = name == kHeuristicResults ? 2 : 0;
  for (int64_t i = 0; name == kHeuristicResults && i < std::min<int64_t>(room, 2); ++i)
    static_cast<Descriptor**>(values)[i]->engine = i;
  if (name == kPlanWorkspaceSize)
    *static_cast<int64_t*>(values) = descriptor->engine == 0 ? settings().workspace_mib << 20 : 0;
  return 0;
}

STAND_IN int cudnnBackendExecute(Handle handle) { return Run(*handle); }
// NOLINTEND(readability-named-parameter)

}  // namespace lockstep::dry_gpu
