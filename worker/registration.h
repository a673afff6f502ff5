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

// One lease with the coordinator, and the attempts that were assigned under it, which end when it
// does. While the lease lasts, the attempts survive a broken connection or a restart of the
// coordinator.
class Registration {
 public:
  // Registers in the background, and waits there for the coordinator if necessary. `context` must
  // outlive the registration.
  Registration(const WorkerContext& context, const v1::Worker& worker);
  // Kills the ranks, and only then disconnects.
  ~Registration();

  // Sends a heartbeat if one is due; call it often. Returns OK while the lease lasts, and
  // afterwards the reason why it ended.
  absl::Status Maintain(bool is_leaving);
  // Whether a worker that is leaving has no attempt left, and will be given no new one.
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

  // This mutex is held while the attempts' threads are joined, so those threads must not take it.
  absl::Mutex attempts_mutex_;
  std::map<std::string, std::unique_ptr<Attempt>> attempts_;
  std::map<std::string, Checker> checkers_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace lockstep
