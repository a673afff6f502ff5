#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/io/file.h"
#include "grpcpp/channel.h"
#include "worker/cache.h"

namespace lockstep {

// What all attempts of a worker share.
struct WorkerContext {
  std::string name;
  std::string rank_program;
  Path scratch_root;
  Cache& cache;
  // By name, without links.
  std::map<std::string, Path> data_roots;
  std::shared_ptr<grpc::Channel> coordinator;
  // A second connection to it, so that no heartbeat queues behind a file.
  std::shared_ptr<grpc::Channel> transfers;
};

}  // namespace lockstep
