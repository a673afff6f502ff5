// How ranks find one another and form groups.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <string>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/shared_keys.h"

namespace lockstep {

// Forms the group called `name`, and blocks until all `size` members have asked for it.
using Connector = std::function<Communicator(const std::string& name, int rank, int size)>;

// How the waits of a process's groups are watched.
struct Watch {
  // May be null; else it must outlive the groups.
  Activity* activity = nullptr;
  // Any longer wait throws. This is enough for the slowest rank to fetch and load a large model.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// Groups use NCCL on a GPU, and on CPU Gloo listening at the IP address `address`.
// `file` must be new, and used by these `ranks` alone.
Connector ConnectThroughFile(const std::string& file, int ranks, c10::Device device,
                             const std::string& address, Watch watch = {});
Connector ConnectThroughKeys(SharedKeys keys, c10::Device device, const std::string& address,
                             Watch watch = {});

}  // namespace lockstep
