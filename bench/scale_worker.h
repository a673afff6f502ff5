#pragma once

#include <atomic>
#include <map>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/net/access.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {

// Speaks the worker's protocol over two connections, as a real one does, and computes nothing. A
// step takes a second, or no time in a job with the label `kInstantJob`. It lives until the process
// ends.
class SimulatedWorker {
 public:
  static constexpr int kSlots = 8;
  static constexpr char kInstantJob[] = "instant";

  // `lapses` counts the streams that ended and the heartbeats that failed.
  SimulatedWorker(const Access& access, std::string name, std::atomic<int>& lapses);

 private:
  struct Work {
    v1::Assignment assignment;
    int step = -1;
    int64_t sequence = 0;
    absl::Time due = absl::InfinitePast();
  };

  void Follow();
  void Beat();
  void Train();
  void Advance(const std::string& lease, Work& work);

  const std::string name_;
  std::atomic<int>& lapses_;
  v1::WorkerService::Stub stub_;
  v1::WorkerService::Stub transfers_;
  absl::Mutex mutex_;
  v1::RegisterResponse wanted_;
  bool has_news_ = false;
};

}  // namespace lockstep
