#include "worker/checker.h"

#include "common/spec/rank_program.h"
#include "common/status.h"
#include "common/text.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/local_inputs.h"

namespace lockstep {

Checker::Checker(const WorkerContext& context, const v1::Check& check)
    : link_(context, [](const absl::Status&) {}), thread_([this, &context, check] {
        v1::ReportCheckRequest request;
        request.set_check_id(check.id());
        absl::StatusOr<v1::Plan> plan = Run(context, check);
        // Each try replaces a cached copy that has proved to be damaged.
        for (int left = check.inputs_size() + 2; left > 0 && absl::IsAborted(plan.status()); --left)
          plan = Run(context, check);
        const std::string text = ValidUtf8(plan.status().message());
        if (plan.ok()) {
          *request.mutable_plan() = *plan;
        } else if (absl::IsInvalidArgument(plan.status())) {
          request.set_refusal(text);
        } else {
          request.set_failure(absl::StrCat("worker ", context.name, ": ", text));
        }
        link_.Call(&StorageLink::Stub::ReportCheck, request).IgnoreError();
      }) {}

absl::StatusOr<v1::Plan> Checker::Run(const WorkerContext& context, const v1::Check& check) {
  LocalInputs inputs(context, link_, check.team());
  const std::vector<v1::JobSpec> runs(check.runs().begin(), check.runs().end());
  RETURN_IF_ERROR(inputs.Find(runs, check.inputs()));
  if (RootFiles recorded = check.root_files(); !recorded.empty()) {
    ASSIGN_OR_RETURN(const RootFiles found, inputs.SurveyRoots(recorded));
    const absl::Status merged = MergeRootFiles(found, recorded);
    if (!merged.ok()) return BadInput(merged.message());
    return v1::Plan();
  }
  RETURN_IF_ERROR(inputs.Fetch([](const std::string&) { return true; }));
  v1::CheckTask task;
  task.set_estimate(check.estimate());
  *task.mutable_runs() = check.runs();
  for (v1::LocalFile& file : inputs.files()) *task.add_files() = std::move(file);
  ASSIGN_OR_RETURN(const v1::CheckResult result,
                   CheckWithEngine(task, [&] { return link_.is_open(); }));
  if (result.has_damage()) return absl::AbortedError(inputs.Distrust(result.damage()).text());
  ASSIGN_OR_RETURN(v1::Plan plan, PlanOf(result));
  plan.mutable_warnings()->Add(inputs.warnings().begin(), inputs.warnings().end());
  return plan;
}

}  // namespace lockstep
