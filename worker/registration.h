#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/attempt.h"
#include "worker/checker.h"
#include "worker/coordinator_link.h"
#include "worker/worker_context.h"

namespace lockstep {

// One lease with the coordinator, and the attempts assigned under it. They end together. Within
// the lease they outlast a broken connection, or a restart of the coordinator.
class Registration {
 public:
  // Waits for the coordinator in the background. `context` must outlive the registration.
  Registration(const WorkerContext& context, const v1::Worker& worker);
  // Kills the ranks, and only then disconnects.
  ~Registration();

  // Call often. Renews the lease when that is due, and returns why it is over, once it is.
  absl::Status Maintain(bool is_leaving);
  // For a worker that is leaving: whether it has no attempt, and will be given none.
  bool MayLeave();
  bool IsRemoved();
  bool IsConnected();

 private:
  absl::Status Follow(const v1::Worker& worker, grpc::ClientContext& rpc);
  void Reconcile(const v1::RegisterResponse& wanted);
  void StopAttempts();

  const WorkerContext& context_;
  v1::WorkerService::Stub stub_;
  CoordinatorLink link_;
  absl::Time last_beat_ = absl::InfinitePast();
  bool said_leaving_ = false;

  absl::Mutex state_mutex_;
  v1::RegisterResponse wanted_;
  bool is_connected_ = false;
  absl::Time expiry_ = absl::InfiniteFuture();
  absl::Status end_;

  // Held while attempts are joined, so their threads must not take it.
  absl::Mutex attempts_mutex_;
  std::map<std::string, std::unique_ptr<Attempt>> attempts_;
  std::map<std::string, Checker> checkers_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace lockstep
