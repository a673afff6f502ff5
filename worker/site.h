#pragma once

#include <memory>
#include <string>

#include "common/digest_store.h"
#include "common/file.h"
#include "grpcpp/channel.h"

namespace lockstep {

// What all attempts of a worker share.
struct Site {
  std::string name;
  std::string rank_program;
  Path scratch_root;
  DigestStore cache;
  std::shared_ptr<grpc::Channel> coordinator;
  // A second connection to it, so that no heartbeat queues behind a file.
  std::shared_ptr<grpc::Channel> transfers;
};

}  // namespace lockstep
