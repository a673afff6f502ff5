// How ranks find one another and form groups.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <string>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/shared_keys.h"

namespace lockstep {

// Forms the group called `name`, and blocks until all `size` members have asked for it.
using Connector = std::function<Communicator(const std::string& name, int rank, int size)>;

// Groups use NCCL on a GPU, and on CPU Gloo listening at the IP address `address`.
// `file` must be new, and used by these `ranks` alone.
Connector ConnectThroughFile(const std::string& file, int ranks, c10::Device device,
                             const std::string& address);
Connector ConnectThroughKeys(SharedKeys keys, c10::Device device, const std::string& address);

}  // namespace lockstep
