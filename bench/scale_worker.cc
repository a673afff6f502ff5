#include "bench/scale_worker.h"

#include <algorithm>

#include "absl/log/check.h"
#include "absl/log/log.h"
#include "common/io/digest.h"
#include "common/net/lease.h"
#include "common/net/rpc.h"
#include "common/version.h"

namespace lockstep {

using WorkerStub = v1::WorkerService::Stub;

namespace {

// What a run of a comparison observes in a step: four values for each of a model's tensors.
v1::Observation Observe(const v1::JobSpec& spec, int step, bool names_tensors) {
  constexpr int kTensors = 700;
  const auto label = spec.labels().find(SimulatedWorker::kFaultyStep);
  const bool is_faulty =
      spec.mesh().shard() > 1 && label != spec.labels().end() && step >= std::stoi(label->second);
  v1::Observation observation;
  observation.set_step(step);
  for (const v1::Phase phase :
       {v1::GRADIENT, v1::PARAMETER, v1::OPTIMIZER_STATE, v1::OPTIMIZER_STATE}) {
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const uint64_t index = observation.norms_size();
      const bool differs = is_faulty && index == SimulatedWorker::kFaultyTensor;
      observation.add_fingerprints((index + 1) * 0x9e3779b97f4a7c15 * (step + 1) +
                                   (differs ? 1 : 0));
      observation.add_norms(1.0 + tensor);
      if (!names_tensors) continue;
      v1::Observation::Subject& subject = *observation.add_subjects();
      subject.set_phase(phase);
      subject.set_tensor(absl::StrCat("model.layers.", index, ".self_attn.q_proj.weight"));
    }
  }
  return observation;
}

}  // namespace

SimulatedWorker::SimulatedWorker(const Access& access, std::string name, std::atomic<int>& lapses)
    : name_(std::move(name)),
      lapses_(lapses),
      stub_(OpenChannel(access).value()),
      transfers_(OpenChannel(access).value()) {
  CHECK_OK(Call(transfers_, &WorkerStub::ReportCheck, {}).status());
  for (const auto loop : {&SimulatedWorker::ReadAssignments, &SimulatedWorker::SendHeartbeats,
                          &SimulatedWorker::Train})
    std::thread(loop, this).detach();
}

void SimulatedWorker::ReadAssignments() {
  v1::RegisterRequest request;
  request.set_protocol(kWorkerProtocol);
  v1::Worker& worker = *request.mutable_worker();
  worker.set_name(name_);
  worker.set_device(v1::CUDA);
  worker.set_slots(kSlots);
  worker.set_version(kVersion);
  worker.set_numerics("numerics 0, a simulated worker that has no LibTorch, no CUDA and no GPU");
  grpc::ClientContext context;
  const auto reader = stub_.Register(&context, request);
  for (v1::RegisterResponse wanted; reader->Read(&wanted);) {
    for (const v1::Check& check : wanted.checks()) {
      v1::ReportCheckRequest answer;
      answer.set_check_id(check.id());
      answer.mutable_plan();
      CHECK_OK(Call(transfers_, &WorkerStub::ReportCheck, answer).status());
    }
    const absl::MutexLock lock(mutex_);
    wanted_ = wanted;
    has_new_assignments_ = true;
  }
  LOG(ERROR) << name_ << ": " << reader->Finish().error_message();
  ++lapses_;
}

void SimulatedWorker::SendHeartbeats() {
  v1::HeartbeatRequest request;
  for (absl::Time due;; absl::SleepFor(due - SteadyNow())) {
    // A real worker also counts the interval from the sending of a heartbeat.
    due = SteadyNow() + kDefaultLease / kHeartbeatsPerLease;
    {
      const absl::MutexLock lock(mutex_);
      request.set_lease_id(wanted_.lease_id());
    }
    if (request.lease_id().empty()) continue;
    if (!Call(stub_, &WorkerStub::Heartbeat, request, kDefaultLease / 2).ok()) ++lapses_;
  }
}

void SimulatedWorker::Train() {
  std::map<std::string, Work> works;
  v1::RegisterResponse wanted;
  for (absl::Time due = absl::InfiniteFuture();;) {
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithDeadline(absl::Condition(&has_new_assignments_), due);
      if (std::exchange(has_new_assignments_, false)) wanted = wanted_;
    }
    std::erase_if(works, [&](const auto& entry) {
      return std::ranges::count(wanted.assignments(), entry.first, &v1::Assignment::attempt_id) ==
             0;
    });
    due = absl::InfiniteFuture();
    for (const v1::Assignment& assignment : wanted.assignments()) {
      Work& work = works[assignment.attempt_id()];
      work.assignment = assignment;
      if (work.due <= absl::Now()) Advance(wanted.lease_id(), work);
      due = std::min(due, work.due);
    }
  }
}

void SimulatedWorker::Advance(const std::string& lease, Work& work) {
  const v1::Assignment& assignment = work.assignment;
  const v1::JobSpec& spec = assignment.spec();
  const bool is_first = assignment.ranks(0).rank() == 0;
  const bool is_instant = spec.labels().contains(kInstantJob);
  v1::ReportAttemptRequest request;
  v1::Report& report = *request.mutable_report();
  if (work.step < 0 && is_first) report.mutable_ready()->set_steps(spec.steps());
  // A replay shows only its last step.
  if (assignment.has_probe()) work.step = spec.steps() - 1;
  const int reached =
      is_instant ? std::min(spec.steps(), work.step + kInstantSteps) : work.step + 1;
  for (int step = work.step + 1; step <= reached && is_first && assignment.observe(); ++step)
    *report.add_observations() = Observe(spec, step, step == 0 || assignment.has_probe());
  for (int step = std::max(work.step, 0) + 1; step <= reached && is_first; ++step) {
    v1::StepMetrics& metrics = *report.add_metrics();
    metrics.set_step(step);
    metrics.set_loss(1.0 / step);
    metrics.set_step_seconds(1);
  }
  work.step = reached;
  work.due = absl::Now() + absl::Seconds(is_instant ? 0 : 1);

  if (work.step == spec.steps() && !assignment.has_probe()) {
    if (is_first) report.set_fingerprint(1);
    v1::WriteShardRequest shard;
    shard.set_lease_id(lease);
    shard.set_attempt_id(assignment.attempt_id());
    shard.set_step(work.step);
    shard.set_chunk(name_);
    shard.set_is_last(true);
    shard.set_digest(DigestOf(name_));
    CHECK_OK(Call(transfers_, &WorkerStub::WriteShard, shard).status());
    for (const v1::Assignment::Rank& rank : assignment.ranks()) {
      v1::CheckpointPart& part = *report.add_parts();
      part.set_rank(rank.rank());
      part.mutable_checkpoint()->set_format_version(kCheckpointFormatVersion);
      part.mutable_checkpoint()->set_step(work.step);
      part.mutable_checkpoint()->add_shards()->set_digest(shard.digest());
    }
  }
  if (work.step == spec.steps() || assignment.stop()) {
    report.set_released(true);
    work.due = absl::InfiniteFuture();
  }
  if (report.ByteSizeLong() == 0) return;
  request.set_lease_id(lease);
  request.set_attempt_id(assignment.attempt_id());
  request.set_sequence(++work.sequence);
  CHECK_OK(Call(stub_, &WorkerStub::ReportAttempt, request).status());
}

}  // namespace lockstep
