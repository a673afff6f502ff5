// How ranks find one another and form groups.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <string>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/shared_keys.h"

namespace lockstep {

// Forms the group called `name`, in which the caller is member `rank`. Blocks until all `size`
// members have called it, and throws CommunicationError if they do not.
using Connector = std::function<Communicator(const std::string& name, int rank, int size)>;

// How the groups of a process report and limit their waits for other ranks.
struct WaitOptions {
  // Is told which collective the rank waits for. It must outlive the groups, or be null.
  Activity* activity = nullptr;
  // A longer wait throws. The default lets the slowest rank fetch and load a large model.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// A deprecated alias of WaitOptions, for programs written against release 0.2.
using Watch = WaitOptions;

// Both connectors make groups that use NCCL on a GPU and Gloo on the CPU. Gloo listens at the IP
// address `address`.
//
// The ranks find one another through `file`, which must be new and used by these `ranks` alone.
Connector ConnectThroughFile(const std::string& file, int ranks, c10::Device device,
                             const std::string& address, WaitOptions waits = {});
// The ranks find one another through a key-value store.
Connector ConnectThroughKeys(SharedKeys keys, c10::Device device, const std::string& address,
                             WaitOptions waits = {});

}  // namespace lockstep
