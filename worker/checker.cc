#include "worker/checker.h"

#include "common/spec/rank_program.h"
#include "common/status.h"
#include "common/text.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/local_inputs.h"

namespace lockstep {

Checker::Checker(const WorkerContext& context, const v1::Check& check)
    : thread_([this, &context, check] {
        v1::ReportCheckRequest request;
        request.set_check_id(check.id());
        const absl::StatusOr<v1::Plan> plan = Run(context, check);
        const std::string text = ValidUtf8(plan.status().message());
        if (plan.ok()) {
          *request.mutable_plan() = *plan;
        } else if (absl::IsInvalidArgument(plan.status())) {
          request.set_refusal(text);
        } else {
          request.set_failure(absl::StrCat("worker ", context.name, ": ", text));
        }
        v1::WorkerService::Stub stub(context.transfers);
        link_.Call(stub, &v1::WorkerService::Stub::ReportCheck, request).IgnoreError();
      }) {}

absl::StatusOr<v1::Plan> Checker::Run(const WorkerContext& context, const v1::Check& check) {
  LocalInputs inputs(context);
  const std::vector<v1::JobSpec> runs(check.runs().begin(), check.runs().end());
  ASSIGN_OR_RETURN(const auto files, inputs.Collect(runs, check.inputs(), link_));
  v1::CheckTask task;
  task.set_estimate(check.estimate());
  *task.mutable_runs() = check.runs();
  task.mutable_files()->Assign(files.begin(), files.end());
  ASSIGN_OR_RETURN(v1::Plan plan,
                   CheckWithEngine(task, [&] { return !link_.AwaitClose(absl::ZeroDuration()); }));
  plan.mutable_warnings()->Add(inputs.warnings().begin(), inputs.warnings().end());
  return plan;
}

}  // namespace lockstep
