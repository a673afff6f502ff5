#include "worker/checker.h"

#include "common/spec/rank_program.h"
#include "common/status.h"
#include "common/text.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/supplies.h"

namespace lockstep {

Checker::Checker(const Site& site, const v1::Check& check)
    : thread_([this, &site, check] {
        v1::ReportCheckRequest request;
        request.set_check_id(check.id());
        const absl::StatusOr<v1::Plan> plan = Run(site, check);
        const std::string text = ValidUtf8(plan.status().message());
        if (plan.ok()) {
          *request.mutable_plan() = *plan;
        } else if (absl::IsInvalidArgument(plan.status())) {
          request.set_refusal(text);
        } else {
          request.set_failure(absl::StrCat("worker ", site.name, ": ", text));
        }
        v1::WorkerService::Stub stub(site.transfers);
        line_.Call(stub, &v1::WorkerService::Stub::ReportCheck, request).IgnoreError();
      }) {}

absl::StatusOr<v1::Plan> Checker::Run(const Site& site, const v1::Check& check) {
  Supplies supplies(site);
  const std::vector<v1::JobSpec> runs(check.runs().begin(), check.runs().end());
  ASSIGN_OR_RETURN(const auto files, supplies.Gather(runs, check.inputs(), line_));
  v1::CheckTask task;
  task.set_estimate(check.estimate());
  *task.mutable_runs() = check.runs();
  task.mutable_files()->Assign(files.begin(), files.end());
  ASSIGN_OR_RETURN(v1::Plan plan,
                   CheckWithEngine(task, [&] { return !line_.AwaitHangUp(absl::ZeroDuration()); }));
  plan.mutable_warnings()->Add(supplies.warnings().begin(), supplies.warnings().end());
  return plan;
}

}  // namespace lockstep
