#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// Carries one attempt's reports to the coordinator in order, on a thread of its own, so that ranks
// do not wait for the network. Reports that queue up travel as one. Thread-safe.
class Outbox {
 public:
  // `envelope` names the lease and the attempt. Shard files lie in `scratch`; they are no longer
  // uploaded once `stopped` is true. `on_lost` is called if a report cannot be delivered, and later
  // ones are then dropped.
  Outbox(std::shared_ptr<grpc::Channel> coordinator, v1::ReportAttemptRequest envelope,
         Path scratch, const std::atomic<bool>& stopped,
         std::function<void(const absl::Status&)> on_lost);
  // Delivers what is queued, removes `scratch` and reports the attempt released.
  ~Outbox();

  // Blocks while much is queued.
  void Add(const v1::Report& report);

 private:
  void Deliver();
  void UploadShards(v1::Report& report);

  const std::shared_ptr<grpc::Channel> coordinator_;
  const v1::ReportAttemptRequest envelope_;
  const Path scratch_;
  const std::atomic<bool>& stopped_;
  const std::function<void(const absl::Status&)> on_lost_;

  absl::Mutex mutex_;
  v1::Report queued_;
  size_t queued_bytes_ = 0;
  std::thread thread_;
};

}  // namespace lockstep
