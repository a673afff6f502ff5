#pragma once

#include <ATen/record_function.h>

#include <chrono>
#include <map>
#include <string>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Records a timeline of the operators and timed scopes on the thread that made it, for as long as
// it exists. On a GPU the times are those at which the host queues the work.
class Profiler {
 public:
  explicit Profiler(int rank);
  Profiler(const Profiler&) = delete;
  ~Profiler();

  const v1::Timeline& timeline() const { return timeline_; }

 private:
  static std::unique_ptr<at::ObserverContext> Begin(const at::RecordFunction& function);
  static void End(const at::RecordFunction& function, at::ObserverContext* context);
  int64_t Now() const;

  v1::Timeline timeline_;
  std::map<std::string, int, std::less<>> names_;
  const std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  at::CallbackHandle callback_;
};

}  // namespace lockstep
