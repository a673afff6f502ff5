// Jobs and their results as text, for people and for programs.
#pragma once

#include <string>

#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/plan.pb.h"

namespace lockstep {

// The message as JSON, with the proto's own field names, each map sorted by key, and a final
// newline.
std::string JsonText(const google::protobuf::Message& message);

// For example, "first differs at step 3, GRADIENT, in lm_head.weight (norm ratio 0.25)".
std::string DifferenceText(const v1::Difference& difference);

// Why the job's first waiting run or probe waits. It is empty if any of them is running.
std::string WaitingReason(const v1::Job& job);

// Explains a candidate's verdict in a few lines. It is empty for IDENTICAL, and without a verdict.
std::string VerdictNotes(const v1::Run& run);

// A table of the runs, then the first differences, and last the job's state or verdict.
std::string JobText(const v1::Job& job);
std::string PlanText(const v1::Plan& plan);
std::string MemoryText(const v1::MemoryProfile& profile);
std::string JobsText(const v1::ListJobsResponse& list);
std::string EventsText(const v1::ListEventsResponse& list);
std::string CheckpointsText(const v1::ListCheckpointsResponse& list);
std::string LogText(const v1::LogLine& line);

// The metrics as CSV. Every number is printed so that it reads back as the same double.
std::string MetricsCsv(const v1::ListMetricsResponse& list);

// For example, "loss 2.3141  5120 tokens/s".
std::string StepText(const v1::StepMetrics& metrics);

}  // namespace lockstep
