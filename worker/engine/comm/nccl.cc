// Registers NCCL as the backend of CUDA devices when the program loads.
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "worker/engine/comm/backends.h"

namespace lockstep {
namespace {

Backends MakeNccl(const std::shared_ptr<c10d::Backend>& gloo,
                  const c10::intrusive_ptr<c10d::Store>& store, c10::Device device,
                  std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  const auto group =
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, gloo->getRank(), gloo->getSize(), options);
  group->eagerConnectSingleDevice(device);
  return {Shared(group), gloo};
}

[[maybe_unused]] const BackendMaker kInstalled = BackendMakerOf(c10::kCUDA) = MakeNccl;

}  // namespace
}  // namespace lockstep
