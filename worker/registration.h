#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/attempt.h"
#include "worker/site.h"

namespace lockstep {

// One lease with the coordinator, and the attempts assigned under it. They end together.
class Registration {
 public:
  // Waits for the coordinator in the background. `site` must outlive the registration.
  Registration(const Site& site, const v1::Worker& worker);
  // Kills the ranks, and only then disconnects.
  ~Registration();

  // Renews the lease, if it has been granted. Returns why it is over, once it is.
  absl::Status Heartbeat();

 private:
  void Follow(const v1::Worker& worker);
  void Reconcile(const v1::RegisterResponse& wanted);
  void StopAttempts();
  void End(const absl::Status& cause);

  const Site& site_;
  v1::WorkerService::Stub stub_;
  grpc::ClientContext stream_;

  absl::Mutex state_mutex_;
  std::string lease_;
  absl::Status end_;

  // Held while attempts are joined, so their threads must not take it.
  absl::Mutex attempts_mutex_;
  std::map<std::string, std::unique_ptr<Attempt>> attempts_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace lockstep
