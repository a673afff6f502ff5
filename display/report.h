#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// A job's results, as the RPCs of like names give them.
class ReportSource {
 public:
  virtual ~ReportSource() = default;
  virtual absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id,
                                                          const std::string& run) = 0;
  virtual absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                                   int stage) = 0;
  virtual absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                                  bool of_twins) = 0;
};

// The job as it is now, as one HTML page that has no script and loads nothing. One that the
// coordinator serves links back to the queue, and renews itself until the job has ended.
absl::StatusOr<std::string> ReportPage(ReportSource& source, const v1::Job& job, bool is_served);

}  // namespace lockstep
