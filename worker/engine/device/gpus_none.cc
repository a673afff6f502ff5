#include <stdexcept>

#include "worker/engine/device/gpus.h"

namespace lockstep {
namespace {

constexpr char kNoCuda[] = "this build has no CUDA; build with --config=cuda";

}  // namespace

absl::StatusOr<std::vector<std::string>> DescribeGpus() { return absl::NotFoundError(kNoCuda); }

std::string DescribeGpuSoftware() { return ""; }

void SelectGpu(int /*index*/) { throw std::runtime_error(kNoCuda); }

std::function<void()> RecordOnGpu(const std::function<void()>& /*work*/) {
  throw std::runtime_error(kNoCuda);
}

GpuBytes GpuMemory(int /*index*/) { throw std::runtime_error(kNoCuda); }

}  // namespace lockstep
