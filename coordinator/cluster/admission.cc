#include "coordinator/cluster/admission.h"

#include <algorithm>
#include <cmath>

#include "absl/random/random.h"
#include "absl/strings/str_format.h"
#include "common/spec/data_spec.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/spec/names.h"
#include "common/spec/run_spec.h"
#include "common/spec/schedule.h"
#include "common/status.h"
#include "coordinator/verdict/verdicts.h"
#include "google/protobuf/util/message_differencer.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {
namespace {

using google::protobuf::util::MessageDifferencer;

constexpr size_t kMaxRequestIdBytes = 128;

absl::Status CheckRequestId(const std::string& id) {
  if (id.size() <= kMaxRequestIdBytes) return absl::OkStatus();
  return BadInput("request_id is longer than ", kMaxRequestIdBytes, " bytes");
}

std::string TeamOf(const v1::CreateJobRequest& request) {
  return request.team().empty() ? kDefaultTeam : request.team();
}

absl::Status CheckInputs(const v1::JobSpec& run,
                         const google::protobuf::RepeatedPtrField<v1::InputFile>& inputs) {
  if (HasDataset(run.data()) || HasDataset(run.validation().data()))
    return BadInput("data.dataset must be tokenised first; submit the job with the command line ",
                    "or lockstep.Client, or run `lockstep prepare` and give data.prepared");
  for (const InputPath& wanted : InputPaths(run)) {
    const bool is_uploaded = std::ranges::count(inputs, wanted.path, &v1::InputFile::path) > 0;
    if (is_uploaded != AsRootPath(wanted.path).has_value()) continue;
    if (!is_uploaded && wanted.kind == v1::FieldRole::TRACE_FOLDER) continue;
    return BadInput(wanted.field, ": inputs has ", is_uploaded ? "an" : "no",
                    " entry with the path ", wanted.path);
  }
  for (const v1::InputFile& input : inputs) {
    const std::string& member = input.member();
    if (member == "." || member == ".." || member.find_first_of({'/', '\0'}) != std::string::npos)
      return BadInput("inputs: a member of ", input.path(), " is a path; give a file's name");
  }
  return absl::OkStatus();
}

absl::Status ChangeMesh(const v1::MeshShape& mesh, v1::Run& run) {
  if (!run.has_submitted_mesh()) *run.mutable_submitted_mesh() = run.spec().mesh();
  *run.mutable_spec()->mutable_mesh() = WithAllAxes(mesh);
  RETURN_IF_ERROR(Within("a resume keeps the cut", CheckRun(run.spec())));
  if (run.most_stages() == 0 || mesh.pipeline() <= run.most_stages()) return absl::OkStatus();
  return BadInput("mesh.pipeline is ", mesh.pipeline(),
                  ", but each stage needs a unit, such as a transformer block; use 1 to ",
                  run.most_stages());
}

absl::Status ChangeSteps(int steps, v1::Run& run, v1::Job& job) {
  RETURN_IF_ERROR(CheckRange("steps", steps, 1, kMaxSteps));
  if (steps < run.checkpoint_step()) {
    return BadInput("steps is ", steps, ", but run ", run.name(), " has a checkpoint of step ",
                    run.checkpoint_step(), "; give the new total");
  }
  v1::JobSpec& spec = *run.mutable_spec();
  // A run is queued even if it has no step to add. It then only checks its last checkpoint. If that
  // is damaged, it trains again from the one before and rewrites it.
  run.set_state(v1::QUEUED);
  if (steps == spec.steps()) return absl::OkStatus();
  const v1::JobSpec before = spec;
  spec.set_steps(steps);
  const v1::Optimizer::Schedule& schedule = spec.optimizer().schedule();
  RETURN_IF_ERROR(CheckSchedule(schedule, steps));
  std::string warning =
      RateWarning(spec, run.checkpoint_step(),
                  LearningRate(before.optimizer(), run.checkpoint_step(), before.steps()));
  if (warning.empty()) return absl::OkStatus();
  if (!schedule.has_total_steps()) {
    absl::StrAppend(&warning, ", as it decays towards step ", steps, " instead of ", before.steps(),
                    "; to avoid that, fork a checkpoint from before the decay");
  }
  job.add_warnings(warning);
  return absl::OkStatus();
}

void Requeue(v1::Run& run) {
  run.set_state(v1::QUEUED);
  run.clear_fingerprint();
  run.clear_failed_attempts();
  run.clear_interruption();
  run.clear_too_few_ranks();
  run.clear_median_step_seconds();
  run.clear_peak_memory_bytes();
  run.clear_peak_tensor_bytes();
}

}  // namespace

std::string RateWarning(const v1::JobSpec& after, int step, double last) {
  if (step == 0 || step >= after.steps()) return "";
  const double planned = LearningRate(after.optimizer(), step, after.steps());
  const double next = LearningRate(after.optimizer(), step + 1, after.steps());
  const std::string subject =
      absl::StrCat("after step ", step, " the learning rate of run ", after.name());
  if (next == 0 && LearningRate(after.optimizer(), after.steps(), after.steps()) == 0)
    return subject + " is 0, so its weights stay as they are";
  if (std::abs(last - planned) <= 1e-9 * planned || next == last) return "";
  return absl::StrFormat("%s jumps from %.3g to %.3g%s", subject, last, next,
                         last > 0 ? absl::StrFormat(", by a factor of %.3g", next / last) : "");
}

std::string RequestKey(const v1::CreateJobRequest& request) {
  const std::string& id = request.request_id();
  // The default team's keys have no prefix, so that they match those in databases from before
  // schema version 3, which had no teams.
  const bool is_bare = TeamOf(request) == kDefaultTeam && id.find('\n') == std::string::npos;
  return id.empty() || is_bare ? id : absl::StrCat(TeamOf(request), "\n", id);
}

absl::Status InputError(const v1::InputFile& input, const absl::Status& found) {
  absl::Status status = Within("inputs: " + input.path(), found);
  if (!absl::IsNotFound(status)) return status;
  return absl::FailedPreconditionError(absl::StrCat(status.message(), "; upload it first"));
}

absl::StatusOr<v1::Job> AdmitNewJob(const v1::CreateJobRequest& request, int start_step) {
  RETURN_IF_ERROR(CheckPlainName("the team", TeamOf(request)));
  if (!request.worker().empty() && !request.rank_workers().empty())
    return BadInput("worker and rank_workers exclude each other");
  RETURN_IF_ERROR(CheckRequestId(request.request_id()));
  const absl::Status too_large = BadInput(
      "the job with its resolved runs and its list of files is above the limit of 2 MiB; give it "
      "fewer candidates, labels or files");
  if (request.ByteSizeLong() > kMaxJobBytes) return too_large;
  v1::JobSpec seeded = request.spec();
  // A seed that is drawn here is short, so that people can copy it into a job file.
  if (!seeded.has_seed()) seeded.set_seed(absl::Uniform<uint32_t>(absl::BitGen()));
  ASSIGN_OR_RETURN(const JobPlan plan, PlanJob(seeded, start_step));

  v1::Job job;
  job.set_name(seeded.name());
  job.set_state(v1::QUEUED);
  job.set_seed(seeded.seed());
  job.set_worker(request.worker());
  job.set_team(TeamOf(request));
  *job.mutable_rank_workers() = request.rank_workers();
  job.mutable_warnings()->Assign(plan.warnings.begin(), plan.warnings.end());
  std::set<std::string_view> known(plan.warnings.begin(), plan.warnings.end());
  for (const std::string& warning : request.warnings()) {
    if (known.insert(warning).second) job.add_warnings(warning);
  }
  *job.mutable_spec() = request.spec();
  *job.mutable_inputs() = request.inputs();
  *job.mutable_create_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  for (const v1::JobSpec& spec : plan.runs) {
    const int index = job.runs_size();
    v1::Run& run = *job.add_runs();
    run.set_allows_portable(index < request.arithmetic_size() &&
                            request.arithmetic(index) == v1::JobSpec::PORTABLE);
    run.set_name(spec.name());
    run.set_state(v1::QUEUED);
    run.set_step(0);
    run.set_attempts(0);
    *run.mutable_spec() = spec;
  }
  if (job.ByteSizeLong() > kMaxJobBytes) return too_large;
  for (const v1::JobSpec& spec : plan.runs) RETURN_IF_ERROR(CheckInputs(spec, job.inputs()));
  return job;
}

bool IsRepeat(const v1::CreateJobRequest& request, const v1::Job& job) {
  v1::CreateJobRequest first;
  first.set_request_id(request.request_id());
  first.set_is_checked(request.is_checked());
  *first.mutable_warnings() = request.warnings();
  *first.mutable_checkpoint_bytes() = request.checkpoint_bytes();
  *first.mutable_arithmetic() = request.arithmetic();
  first.set_worker(job.worker());
  if (job.team() != TeamOf(request) || job.has_origin()) return false;
  first.set_team(request.team());
  *first.mutable_rank_workers() = job.rank_workers();
  *first.mutable_spec() = job.spec();
  *first.mutable_inputs() = job.inputs();
  return MessageDifferencer::Equals(first, request);
}

absl::StatusOr<v1::Job> AdmitResumedJob(v1::Job job, const v1::ResumeJobRequest& request) {
  RETURN_IF_ERROR(CheckRequestId(request.request_id()));
  if (!request.has_mesh() && !request.run().empty())
    return BadInput("run only says whose mesh changes; give a mesh too, or leave it out");
  if (request.has_mesh() && request.run().empty() && job.runs_size() > 1)
    return BadInput(job.id(), IsSweep(job) ? " is a sweep" : " is a comparison",
                    "; say with --run whose mesh changes");
  // A job that did not succeed has work left even if all its runs did, as it lacks a verdict.
  bool has_work = job.state() != v1::SUCCEEDED;
  ClearVerdicts(job);
  ASSIGN_OR_RETURN(const int chosen, request.has_mesh() ? FindRun(job, request.run()) : 0);
  for (v1::Run& run : *job.mutable_runs()) {
    if (request.has_steps()) RETURN_IF_ERROR(ChangeSteps(request.steps(), run, job));
    if (request.allow_other_numerics()) run.clear_numerics();
    if (run.state() == v1::SUCCEEDED) continue;
    Requeue(run);
    has_work = true;
  }
  v1::Run& run = *job.mutable_runs(chosen);
  if (!has_work || (request.has_mesh() && run.state() == v1::SUCCEEDED)) {
    return absl::FailedPreconditionError(
        absl::StrCat("run ", run.name(), " has taken all of its ", run.spec().steps(),
                     " steps; to train on, give a larger total with --steps"));
  }
  if (request.has_mesh()) RETURN_IF_ERROR(ChangeMesh(request.mesh(), run));
  if (request.has_mesh() && run.spec().reduction() == v1::JobSpec::NATIVE)
    job.add_warnings(
        absl::StrCat("run ", run.name(), " reduces natively, so its bits change with its mesh"));
  if (request.allow_other_numerics())
    job.add_warnings(
        "the job was resumed under any numerics, so its bits may differ from an undisturbed run's");
  if (request.allow_changed_data() && !job.root_files().empty()) {
    job.clear_root_files();
    job.add_warnings(
        "the job was resumed with whatever its data roots held by then, so its result may differ "
        "from an undisturbed run's");
  }
  job.set_state(v1::QUEUED);
  job.set_worker(request.worker());
  if (!request.worker().empty()) job.clear_rank_workers();
  job.clear_error();
  job.clear_end_time();
  job.clear_cancel_requested();
  return job;
}

absl::Status CheckTeamLimits(const v1::Team& team, const v1::JobSpec& run) {
  if (team.has_max_priority() && run.priority() > team.max_priority()) {
    return absl::PermissionDeniedError(absl::StrCat("priority is ", run.priority(), ", and team ",
                                                    team.name(), " may give at most ",
                                                    team.max_priority()));
  }
  for (const std::string& root : DataRoots(run)) {
    if (std::ranges::count(team.data_roots(), root) > 0) continue;
    return absl::PermissionDeniedError(
        absl::StrCat("team ", team.name(), " has no data root ", root,
                     "; an admin gives it one with `lockstep teams set`"));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
