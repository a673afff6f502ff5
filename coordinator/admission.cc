#include "coordinator/admission.h"

#include <algorithm>

#include "absl/random/random.h"
#include "common/job_plan.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "google/protobuf/util/message_differencer.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {
namespace {

using google::protobuf::util::MessageDifferencer;

constexpr size_t kMaxRequestIdBytes = 128;
constexpr size_t kMaxJobBytes = 2 << 20;

absl::Status CheckInputs(const v1::Job& job, const DigestStore& files) {
  for (const v1::InputFile& input : job.inputs()) {
    const absl::Status stored = files.Find(input.digest()).status();
    if (absl::IsNotFound(stored)) {
      return absl::FailedPreconditionError(
          absl::StrCat("inputs: ", input.path(), ": ", stored.message(), "; upload it first"));
    }
    RETURN_IF_ERROR(Within("inputs: " + input.path(), stored));
  }
  for (const v1::Run& run : job.runs()) {
    for (const InputPath& wanted : InputPaths(run.spec())) {
      if (std::ranges::count(job.inputs(), wanted.path, &v1::InputFile::path) == 0) {
        return BadInput(wanted.field, ": inputs has no entry with the path ", wanted.path);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Job> Admit(const v1::CreateJobRequest& request, const DigestStore& files) {
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return BadInput("request_id is longer than ", kMaxRequestIdBytes, " bytes");
  }
  const absl::Status too_large = BadInput("the job with its resolved runs is larger than 2 MiB");
  if (request.ByteSizeLong() > kMaxJobBytes) return too_large;
  v1::JobSpec seeded = request.spec();
  // A picked seed is short, so that people can copy it into a job file.
  if (!seeded.has_seed()) seeded.set_seed(absl::Uniform<uint32_t>(absl::BitGen()));
  ASSIGN_OR_RETURN(const JobPlan plan, PlanJob(seeded));

  v1::Job job;
  job.set_id("j-" + RandomHex());
  job.set_name(seeded.name());
  job.set_state(v1::QUEUED);
  job.set_seed(seeded.seed());
  job.set_worker(request.worker());
  job.mutable_warnings()->Assign(plan.warnings.begin(), plan.warnings.end());
  *job.mutable_spec() = request.spec();
  *job.mutable_inputs() = request.inputs();
  *job.mutable_create_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  for (const v1::JobSpec& spec : plan.runs) {
    v1::Run& run = *job.add_runs();
    run.set_name(spec.name());
    run.set_state(v1::QUEUED);
    run.set_step(0);
    run.set_attempts(0);
    *run.mutable_spec() = spec;
  }
  if (job.ByteSizeLong() > kMaxJobBytes) return too_large;
  RETURN_IF_ERROR(CheckInputs(job, files));
  return job;
}

bool IsRepeat(const v1::CreateJobRequest& request, const v1::Job& job) {
  v1::CreateJobRequest first;
  first.set_request_id(request.request_id());
  first.set_worker(job.worker());
  *first.mutable_spec() = job.spec();
  *first.mutable_inputs() = job.inputs();
  return MessageDifferencer::Equals(first, request);
}

}  // namespace lockstep
