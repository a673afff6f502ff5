#include "coordinator/api/job_checks.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "common/io/file.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {

absl::StatusOr<std::string> JobChecks::Assign(const v1::Check& check,
                                              std::span<const v1::Worker> workers) {
  constexpr int kMostOnAWorker = 2;
  std::set<std::string> roots;
  for (const v1::JobSpec& run : check.runs()) roots.merge(DataRoots(run));
  const absl::MutexLock lock(mutex_);
  std::map<std::string_view, int> counts;
  for (const auto& [id, pending] : pending_) ++counts[pending.worker];
  const auto load = [&](const v1::Worker& worker) {
    return std::pair(counts[worker.name()], worker.busy_slots());
  };
  const v1::Worker* best = nullptr;
  for (const v1::Worker& worker : workers) {
    const bool has_roots = std::ranges::all_of(
        roots, [&](const auto& root) { return std::ranges::count(worker.data_roots(), root) > 0; });
    // A worker that states no version is of a release that has no checks.
    if (!has_roots || worker.version().empty() || worker.draining()) continue;
    if (best == nullptr || load(worker) < load(*best)) best = &worker;
  }
  if (best == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        "no worker", roots.empty() ? "" : " with the data root " + absl::StrJoin(roots, " and "),
        " is connected to check the job"));
  }
  if (load(*best).first >= kMostOnAWorker)
    return absl::ResourceExhaustedError("all workers are checking other jobs");
  pending_.emplace(check.id(), Pending{best->name(), check});
  return best->name();
}

absl::StatusOr<v1::Plan> JobChecks::Run(v1::Check check, std::span<const v1::Worker> workers,
                                        absl::FunctionRef<bool(const std::string&)> should_wait) {
  check.set_id(RandomHex());
  ASSIGN_OR_RETURN(const std::string worker, Assign(check, workers));
  streams_.Notify({worker});
  const absl::Cleanup withdraw = [&] {
    const absl::MutexLock lock(mutex_);
    pending_.erase(check.id());
    streams_.Notify({worker});
  };
  while (should_wait(worker)) {
    const absl::MutexLock lock(mutex_);
    const std::optional<v1::ReportCheckRequest>& answer = pending_.at(check.id()).answer;
    const auto has_come = [&] { return answer.has_value(); };
    mutex_.AwaitWithTimeout(absl::Condition(&has_come), absl::Milliseconds(200));
    if (!answer) continue;
    if (answer->has_plan()) return answer->plan();
    return answer->has_refusal() ? BadInput(answer->refusal())
                                 : absl::InternalError(answer->failure());
  }
  return absl::UnavailableError(absl::StrCat("worker ", worker, " left while it checked the job"));
}

void JobChecks::ListFor(const std::string& worker, v1::RegisterResponse& response) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [id, pending] : pending_) {
    if (pending.worker == worker) *response.add_checks() = pending.check;
  }
}

void JobChecks::Answer(const v1::ReportCheckRequest& answer) {
  const absl::MutexLock lock(mutex_);
  if (const auto found = pending_.find(answer.check_id()); found != pending_.end())
    found->second.answer = answer;
}

}  // namespace lockstep
