// What the commands that watch a job share: its progress, its outcome, and the folder of --out.
#pragma once

#include <iostream>
#include <span>
#include <string>

#include "client/export/export.h"
#include "client/service.h"

namespace lockstep {

void Warn(auto&& warnings) {
  for (const std::string& warning : warnings) std::cerr << "warning: " << warning << '\n';
}

ExitCode Outcome(const v1::Job& job);

// Shows progress until the job is final. The first Ctrl-C cancels the job or detaches from it; a
// second ends the client at once.
absl::StatusOr<v1::Job> Follow(Connection& connection, const std::string& id, bool owns_job,
                               const v1::Job& known);

// Returns the step of the run's best checkpoint, or an error that says why it has none.
absl::StatusOr<int> BestStep(const v1::Run& run);

// Checks --out and its flags before the job starts, so that it does not run for hours and then find
// nowhere to write.
absl::Status CheckOutFolder(const Arguments& arguments, std::span<const v1::JobSpec> runs);

// Follows a queued job to its end, prints it, and writes its results to --out. Of a sweep in which
// some runs have failed, it writes those that have succeeded.
absl::StatusOr<ExitCode> FollowAndReport(const Arguments& arguments, const Service& service,
                                         const v1::Job& queued);

}  // namespace lockstep
