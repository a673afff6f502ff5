// Lets a build register a device's communication backend, such as NCCL, as the program loads. The
// rest of the engine is therefore compiled once for both the CPU and the CUDA build.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <array>
#include <chrono>
#include <memory>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace lockstep {

// The two backends of a Communicator. They may be the same one.
struct Backends {
  // Carries the model's tensors.
  std::shared_ptr<c10d::Backend> device;
  // Carries values that the host reads, such as counts and shapes.
  std::shared_ptr<c10d::Backend> host;
};

// Makes the backends of a new group. All its members call it together. `gloo` is the group's Gloo
// backend, and the keys in `store` belong to this call alone.
using BackendMaker = Backends (*)(const std::shared_ptr<c10d::Backend>& gloo,
                                  const c10::intrusive_ptr<c10d::Store>& store, c10::Device device,
                                  std::chrono::milliseconds timeout);

// The maker that is registered for a device type. It is null if Gloo carries everything.
inline BackendMaker& BackendMakerOf(c10::DeviceType type) {
  static std::array<BackendMaker, c10::COMPILE_TIME_MAX_DEVICE_TYPES> makers = {};
  return makers.at(static_cast<size_t>(type));
}

// Converts LibTorch's pointer to a shared_ptr, whose users need not include the backend's header.
template <typename Backend>
std::shared_ptr<c10d::Backend> Shared(const c10::intrusive_ptr<Backend>& backend) {
  return {backend.get(), [backend](c10d::Backend*) {}};
}

}  // namespace lockstep
