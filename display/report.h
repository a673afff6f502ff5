#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Supplies a job's results to a report, as ListMetrics, GetMemory and GetDistances do.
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

// Renders the job's current state as one HTML page that has no script and loads no other file. If
// `is_served`, the page is for the coordinator's web server: it links back to the queue, and
// reloads itself until the job has ended.
absl::StatusOr<std::string> ReportPage(ReportSource& source, const v1::Job& job, bool is_served);

}  // namespace lockstep
