// Joins the collectives of a device to the engine, which is compiled once for all builds.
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

// What a Communicator is made of.
struct Backends {
  // For the tensors of the model.
  std::shared_ptr<c10d::Backend> device;
  // For what the host reads, such as counts and shapes.
  std::shared_ptr<c10d::Backend> host;
};

// Collective. `gloo` is the group's Gloo backend, and `store` has keys of its own.
using BackendMaker = Backends (*)(const std::shared_ptr<c10d::Backend>& gloo,
                                  const c10::intrusive_ptr<c10d::Store>& store, c10::Device device,
                                  std::chrono::milliseconds timeout);

// Null where Gloo carries everything. The CUDA build sets that of CUDA as the program loads.
inline BackendMaker& BackendMakerOf(c10::DeviceType type) {
  static std::array<BackendMaker, c10::COMPILE_TIME_MAX_DEVICE_TYPES> makers = {};
  return makers.at(static_cast<size_t>(type));
}

template <typename Backend>
std::shared_ptr<c10d::Backend> Shared(const c10::intrusive_ptr<Backend>& backend) {
  return {backend.get(), [backend](c10d::Backend*) {}};
}

}  // namespace lockstep
