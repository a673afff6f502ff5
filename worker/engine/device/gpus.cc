#include "worker/engine/device/gpus.h"

#include <stdexcept>

namespace lockstep {
namespace {

constexpr char kNoCuda[] = "this build has no CUDA; build with --config=cuda";

}  // namespace

absl::StatusOr<std::vector<std::string>> Gpus::Describe() const {
  return absl::NotFoundError(kNoCuda);
}

void Gpus::Select(int /*index*/) const { throw std::runtime_error(kNoCuda); }

std::function<void()> Gpus::Capture(const std::function<void()>& /*work*/) const {
  throw std::runtime_error(kNoCuda);
}

GpuBytes Gpus::Memory(int /*index*/) const { throw std::runtime_error(kNoCuda); }

const Gpus*& HostGpus() {
  static const Gpus kNone;
  static const Gpus* gpus = &kNone;
  return gpus;
}

}  // namespace lockstep
