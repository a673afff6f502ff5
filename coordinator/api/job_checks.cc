#include "coordinator/api/job_checks.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "common/io/file.h"
#include "common/net/lease.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/cluster/older_workers.h"

namespace lockstep {

absl::StatusOr<v1::Plan> JobChecks::Run(const Request& request,
                                        absl::FunctionRef<bool()> is_wanted) {
  // Each call holds a thread of the server, and takes the cluster's lock a few times a second.
  constexpr int kMostCalls = 128;
  const absl::Cleanup leave = [&] { --calls_; };
  if (++calls_ > kMostCalls) {
    return absl::FailedPreconditionError(
        absl::StrCat(kMostCalls, " other jobs are waiting for a worker's check"));
  }
  const absl::Time deadline = SteadyNow() + request.patience;
  const auto at_most = [&](absl::Duration pause) {
    return std::min(pause, deadline - SteadyNow());
  };
  const auto check_still_wanted = [&] {
    if (!is_wanted()) return absl::CancelledError("the call was cancelled");
    if (SteadyNow() < deadline) return absl::OkStatus();
    return absl::DeadlineExceededError("no worker checked the job in the time that the call had");
  };

  while (!TakeTurn(request, at_most(absl::Seconds(1)))) RETURN_IF_ERROR(check_still_wanted());
  v1::Check check = request.check;
  check.set_id(RandomHex());
  std::optional<std::string> worker;
  while (!worker) {
    RETURN_IF_ERROR(check_still_wanted());
    ASSIGN_OR_RETURN(const std::vector<std::string> workers, CapableWorkers(request));
    worker = Assign(check, workers, at_most(absl::Seconds(1)));
  }
  const absl::Cleanup withdraw = [&] {
    const absl::MutexLock lock(mutex_);
    pending_.erase(check.id());
    streams_.Notify({*worker});
  };
  streams_.Notify({*worker});
  while (true) {
    if (auto result = AwaitAnswer(check.id(), at_most(absl::Milliseconds(200))))
      return *std::move(result);
    RETURN_IF_ERROR(check_still_wanted());
    if (cluster_->admin_requests().IsConnected(*worker)) continue;
    return absl::UnavailableError(
        absl::StrCat("worker ", *worker, " left while it checked the job"));
  }
}

bool JobChecks::TakeTurn(const Request& request, absl::Duration timeout) {
  if (request.key.empty()) return true;
  const absl::MutexLock lock(mutex_);
  const auto is_free = [&] { return !turns_.contains(request.key); };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&is_free), timeout)) return false;
  turns_[request.key] = &request;
  return true;
}

void JobChecks::EndTurn(const Request& request) {
  const absl::MutexLock lock(mutex_);
  const auto turn = turns_.find(request.key);
  if (turn != turns_.end() && turn->second == &request) turns_.erase(turn);
}

absl::StatusOr<std::vector<std::string>> JobChecks::CapableWorkers(const Request& request) {
  std::set<std::string> roots;
  bool needs_later_release = false;
  for (const v1::JobSpec& run : request.check.runs()) {
    roots.merge(DataRoots(run));
    needs_later_release |= NeedsLaterRelease(run, request.check.inputs());
  }
  std::vector<v1::Worker> workers = cluster_->admin_requests().ListWorkers();
  std::ranges::stable_sort(workers, {}, &v1::Worker::busy_slots);
  std::vector<std::string> names;
  for (const v1::Worker& worker : workers) {
    const bool has_roots = std::ranges::all_of(
        roots, [&](const auto& root) { return std::ranges::count(worker.data_roots(), root) > 0; });
    const bool is_allowed =
        request.workers.empty() || std::ranges::count(request.workers, worker.name()) > 0;
    if (needs_later_release && IsOfRelease02(worker)) continue;
    // A worker that states no version is of a release that has no checks.
    if (has_roots && is_allowed && !worker.version().empty() && !worker.draining())
      names.push_back(worker.name());
  }
  if (!names.empty()) return names;
  return absl::FailedPreconditionError(absl::StrCat(
      "no worker", roots.empty() ? "" : " with the data root " + absl::StrJoin(roots, " and "),
      " is connected to check the job"));
}

const std::string* JobChecks::Choose(std::span<const std::string> workers) const {
  constexpr int kMostOnAWorker = 2;
  std::map<std::string_view, int> counts;
  for (const auto& [id, pending] : pending_) ++counts[pending.worker];
  const auto count_of = [&](const std::string& worker) {
    return counts.contains(worker) ? counts.at(worker) : 0;
  };
  const std::string& best = *std::ranges::min_element(workers, {}, count_of);
  return count_of(best) < kMostOnAWorker ? &best : nullptr;
}

std::optional<std::string> JobChecks::Assign(const v1::Check& check,
                                             std::span<const std::string> workers,
                                             absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  const auto has_room = [&] { return Choose(workers) != nullptr; };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&has_room), timeout)) return std::nullopt;
  const std::string& worker = *Choose(workers);
  pending_.emplace(check.id(), Pending{worker, check});
  return worker;
}

std::optional<absl::StatusOr<v1::Plan>> JobChecks::AwaitAnswer(const std::string& id,
                                                               absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  const std::optional<v1::ReportCheckRequest>& answer = pending_.at(id).answer;
  const auto has_come = [&] { return answer.has_value(); };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&has_come), timeout)) return std::nullopt;
  if (answer->has_plan()) return answer->plan();
  return answer->has_refusal() ? BadInput(answer->refusal())
                               : absl::InternalError(answer->failure());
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
