#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/io/file.h"
#include "grpcpp/channel.h"
#include "worker/cache.h"

namespace lockstep {

// What all attempts and checks of a worker share.
struct WorkerContext {
  std::string name;
  std::string numerics;
  std::string rank_program;
  Path scratch_root;
  Cache& cache;
  // The folder of each data root by its name, with symbolic links resolved.
  std::map<std::string, Path> data_roots;
  std::shared_ptr<grpc::Channel> coordinator;
  // A second connection to the coordinator, for files, so that no heartbeat queues behind one.
  std::shared_ptr<grpc::Channel> transfers;
  // As in Host.
  int slot_cores = 1;
};

}  // namespace lockstep
