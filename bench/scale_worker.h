#pragma once

#include <atomic>
#include <map>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/net/access.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {

// A worker that computes nothing, but speaks the protocol over two connections as a real one does.
// Every job passes its check at once. A step takes a second, or no time in a job with the label
// `kInstantJob`. Its threads never end, so it must live until the process does.
class SimulatedWorker {
 public:
  static constexpr int kSlots = 8;
  static constexpr char kInstantJob[] = "instant";
  // Such a job reports this many steps at a time.
  static constexpr int kInstantSteps = 20;
  // From the step that this label gives, a comparison's candidate has another gradient in the
  // tensor with this index.
  static constexpr char kFaultyStep[] = "faulty_step";
  static constexpr int kFaultyTensor = 123;
  // `lapses` counts the streams that ended and the heartbeats that failed.
  SimulatedWorker(const Access& access, std::string name, std::atomic<int>& lapses);

 private:
  // This worker's part of one attempt.
  struct Work {
    v1::Assignment assignment;
    // The last finished step, or -1 before the attempt has started.
    int step = -1;
    int64_t sequence = 0;
    absl::Time due = absl::InfinitePast();
  };

  // Each of these three loops runs on a thread of its own.
  void ReadAssignments();
  void SendHeartbeats();
  void Train();
  // Takes the attempt's next step, and reports it.
  void Advance(const std::string& lease, Work& work);

  const std::string name_;
  std::atomic<int>& lapses_;
  v1::WorkerService::Stub stub_;
  v1::WorkerService::Stub transfers_;
  absl::Mutex mutex_;
  v1::RegisterResponse wanted_;
  bool has_new_assignments_ = false;
};

}  // namespace lockstep
