#include "tests/gpu_kernels/gpu.h"
#include "worker/engine/device/gpus.h"

namespace lockstep {

void WithGpuKernels(const std::function<void(c10::Device)>& work) {
  const auto gpus = HostGpus()->Describe();
  TORCH_CHECK(gpus.ok(), gpus.status().message());
  HostGpus()->Select(0);
  work({c10::kCUDA, 0});
}

int64_t ManyElements() { return 5'000'001; }

}  // namespace lockstep
