#include "tests/gpu_kernels/gpu.h"
#include "worker/engine/device/gpus.h"

namespace lockstep {

std::vector<at::Tensor> WithGpuKernels(
    const std::function<std::vector<at::Tensor>(at::Device)>& work) {
  const auto gpus = HostGpus()->Describe();
  TORCH_CHECK(gpus.ok(), gpus.status().message());
  HostGpus()->Select(0);
  return work({at::kCUDA, 0});
}

int64_t ManyElements() { return 5'000'001; }

}  // namespace lockstep
