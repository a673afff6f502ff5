#include "tests/coordinator/simulation/fake_client.h"

#include "common/spec/job_state.h"

namespace lockstep::simulation {

FakeClient::FakeClient(World& world, FakeCoordinator& coordinator, int index)
    : world_(world), coordinator_(coordinator) {
  request_.set_request_id(absl::StrCat("r", index));
  request_.add_inputs()->set_path("t");
  v1::JobSpec& spec = *request_.mutable_spec();
  spec.set_seed(world.random());
  spec.mutable_model()->mutable_llama();
  spec.mutable_data()->set_tokens("t");
  spec.mutable_data()->set_sequence_length(2);
  spec.mutable_optimizer()->mutable_sgd();
  spec.set_batch_size(4);
  spec.set_steps(4 + world.Below(8));
  spec.mutable_checkpoint()->set_every(1 + world.Below(3));
  spec.mutable_checkpoint()->set_keep(1 + world.Below(2));
  spec.set_max_attempts(1 + world.Below(4));
  spec.mutable_mesh()->set_shard(1 + world.Below(4));
  spec.mutable_min_mesh()->set_shard(1 + world.Below(spec.mesh().shard()));
  if (world.OneIn(4)) {
    v1::JobSpec& candidate = *spec.mutable_compare()->add_candidates();
    if (world.OneIn(2))
      (*candidate.mutable_labels())[kDiffersFrom] = absl::StrCat(1 + world.Below(4));
    if (world.OneIn(3))
      (*candidate.mutable_labels())[kOverflowsAt] = absl::StrCat(1 + world.Below(4));
    spec.mutable_compare()->set_stop_early(world.OneIn(2));
    // The runs of a comparison take turns only if they are long.
    if (world.OneIn(60)) {
      spec.set_steps(205);
      spec.mutable_mesh()->set_shard(4);
      spec.mutable_checkpoint()->set_every(50);
    }
  } else if (world.OneIn(6)) {
    for (const int seed : {1, 2})
      (*spec.mutable_sweep())["seed"].add_values()->set_number_value(seed);
  }
  if (world.OneIn(4)) {
    spec.mutable_validation()->mutable_data()->set_tokens("t");
    spec.mutable_checkpoint()->set_keep_best(true);
  }
  spec.set_priority(world.Below(2));
}

void FakeClient::Submit() {
  if (!coordinator_.is_up()) return;
  const absl::StatusOr<v1::Job> job = coordinator_->job_requests().Create(request_);
  if (!coordinator_.Survived() || (!job.ok() && coordinator_.is_disk_full())) return;
  Require(job.ok() && (job_id_.empty() || job_id_ == job->id()), "a request has one job");
  job_id_ = job->id();
}

void FakeClient::CancelOrResume() {
  if (!coordinator_.is_up() || job_id_.empty()) return;
  JobRequests& jobs = coordinator_->job_requests();
  const v1::Job job = *jobs.Get(job_id_);
  v1::ResumeJobRequest request;
  request.set_id(job_id_);
  request.set_request_id(absl::StrCat(++requests_));
  request.set_steps(job.runs(0).spec().steps() + world_.Below(2));
  if (!IsFinal(job.state())) {
    jobs.Cancel(job_id_).IgnoreError();
  } else if (jobs.Resume(request).ok() && coordinator_.Survived()) {
    Require(jobs.Resume(request).ok(), "a resume can be repeated");
    ++world_.tally["resumes"];
  }
  coordinator_.Survived();
}

}  // namespace lockstep::simulation
