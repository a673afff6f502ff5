#pragma once

#include <functional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "lockstep/v1/worker_service.pb.h"
#include "worker/coordinator_link.h"

namespace lockstep {

// Delivers one attempt's reports to the coordinator, in order and exactly once. It does so on a
// thread of its own, so that ranks do not wait for the network. Reports that queue up are merged
// into one. Thread-safe.
class Outbox {
 public:
  // `envelope` names the lease and the attempt. `on_refusal` is called if the coordinator refuses a
  // report.
  Outbox(const std::shared_ptr<grpc::Channel>& coordinator, v1::ReportAttemptRequest envelope,
         std::function<void()> on_refusal);
  ~Outbox();

  // Queues a report, and blocks while the queue is full. A report that says `released` must be the
  // last.
  void Add(const v1::Report& report);
  void Add(const v1::Failure& failure);
  // Drops the queued reports, and all that are added later.
  void Close();

 private:
  void Deliver(const std::shared_ptr<grpc::Channel>& coordinator, v1::ReportAttemptRequest request);

  const std::function<void()> on_refusal_;
  CoordinatorLink link_;
  absl::Mutex mutex_;
  v1::Report queued_;
  size_t queued_bytes_ = 0;
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace lockstep
