#include "worker/attempt.h"

#include <fcntl.h>
#include <poll.h>

#include <vector>

#include "absl/log/log.h"
#include "common/log.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/failure.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"
#include "worker/attempt_inputs.h"
#include "worker/shard_sender.h"

namespace lockstep {
namespace {

// Fails if the folder's disk is full. Without this check, ranks that cannot write their rendezvous
// file would only report that they lost touch with one another.
absl::Status CheckRoom(const Path& folder) {
  ASSIGN_OR_RETURN(const File probe, File::Open(folder / "probe", O_WRONLY | O_CREAT));
  Remove(folder / "probe");
  return probe.WriteAt(0, std::string(64 << 10, '\0'));
}

}  // namespace

Attempt::Attempt(const WorkerContext& context, const std::string& lease, v1::Assignment assignment)
    : context_(context),
      assignment_(std::move(assignment)),
      name_{lease, assignment_.attempt_id()},
      scratch_(context.scratch_root / RandomHex()),
      link_(context, std::bind_front(&Attempt::TellOfOutage, this)),
      heartbeats_(StepTimeout(assignment_.spec())),
      outbox_(context.coordinator, name_.In<v1::ReportAttemptRequest>(), [this] { Stop(); }) {
  Follow(assignment_);
  thread_ = std::thread(&Attempt::Run, this);
}

Attempt::~Attempt() {
  Abandon();
  thread_.join();
}

void Attempt::Follow(const v1::Assignment& assignment) {
  pauses_ = assignment.pause();
  if (assignment.stop()) Stop();
}

void Attempt::Abandon() {
  outbox_.Close();
  Stop();
}

void Attempt::Stop() {
  stopped_ = true;
  link_.Close();
}

void Attempt::Run() {
  const std::vector<std::pair<std::string, std::string>> fields = {
      {"job", assignment_.job_id()},
      {"run", assignment_.run_name()},
      {"attempt", assignment_.attempt_id()}};
  LogEvent("attempt_started", absl::StrCat("ranks here: ", assignment_.ranks_size()), fields);
  const absl::Status status = Within("worker " + context_.name, Execute());
  if (!status.ok() && !stopped_) outbox_.Add(FailureOf(status));
  inputs_.reset();
  // The coordinator may call the job finished as soon as it reads the last report.
  Remove(scratch_);
  LogEvent("attempt_released", "the attempt has no ranks left", fields);
  v1::Report last;
  last.set_released(true);
  outbox_.Add(last);
}

absl::Status Attempt::Execute() {
  if (stopped_) return absl::OkStatus();
  ASSIGN_OR_RETURN(v1::RankTask task, PrepareTask());
  LocalInputs& inputs = inputs_.emplace(context_, link_, assignment_.team());
  if (auto failure =
          AttemptInputs(context_, link_, name_, assignment_, scratch_, inputs).Collect()) {
    failure->set_text(absl::StrCat("worker ", context_.name, ": ", failure->text()));
    if (!stopped_) outbox_.Add(*failure);
    return absl::OkStatus();
  }
  for (v1::LocalFile& file : inputs.files()) *task.add_files() = std::move(file);
  RETURN_IF_ERROR(AwaitOtherWorkers());
  RankServer server(context_.coordinator, *this);
  std::list<RankProcess> ranks;
  for (const v1::Assignment::Rank& rank : assignment_.ranks()) {
    task.set_rank(rank.rank());
    task.set_slot(rank.slot());
    if (!task.shares_storage()) {
      task.set_checkpoint_folder(ShardsFolder(rank.rank()).string());
      RETURN_IF_ERROR(MakeFolder(task.checkpoint_folder()));
    }
    heartbeats_.Expect(rank.rank(), SteadyNow());
    ASSIGN_OR_RETURN(const File socket, server.Connect());
    ASSIGN_OR_RETURN(RankProcess process, RankProcess::Start(context_.rank_program, task, socket));
    ranks.push_back(std::move(process));
  }
  Supervise(ranks);
  return absl::OkStatus();
}

absl::StatusOr<v1::RankTask> Attempt::PrepareTask() {
  RETURN_IF_ERROR(MakeFolder(scratch_));
  RETURN_IF_ERROR(CheckRoom(scratch_));
  const std::string& shared = assignment_.checkpoint_folder();
  if (!shared.empty() && !Exists(shared)) {
    return absl::FailedPreconditionError(absl::StrCat(
        shared, " is missing; mount the coordinator's --checkpoint-dir under that path"));
  }
  v1::RankTask task;
  task.set_attempt_id(assignment_.attempt_id());
  *task.mutable_spec() = assignment_.spec();
  task.set_address(assignment_.address());
  task.set_cores(context_.slot_cores);
  *task.mutable_ranks_by_worker() = assignment_.ranks_by_worker();
  task.set_observe(assignment_.observe());
  task.set_sketch(assignment_.sketch());
  if (assignment_.has_probe()) *task.mutable_probe() = assignment_.probe();
  task.set_checkpoint_folder(shared);
  task.set_shares_storage(!shared.empty());
  if (!assignment_.served_rendezvous()) task.set_rendezvous_file((scratch_ / "meet").string());
  if (assignment_.start_step() > 0) {
    ASSIGN_OR_RETURN(v1::RestorePoint point, link_.Call(&StorageLink::Stub::GetRestorePoint,
                                                        name_.In<v1::GetRestorePointRequest>()));
    *task.mutable_restore() =
        restore_point_.emplace(link_, std::move(point), scratch_ / "restore").manifest();
  }
  return task;
}

absl::Status Attempt::AwaitOtherWorkers() {
  using Stub = v1::RendezvousService::Stub;
  if (!assignment_.served_rendezvous()) return absl::OkStatus();
  Stub stub(context_.transfers);
  const auto about = [&](auto request, const char* key) {
    request.set_attempt_id(assignment_.attempt_id());
    request.set_key(key);
    return request;
  };
  auto arrival = about(v1::AddToKeyRequest(), "prepared workers");
  arrival.set_amount(1);
  ASSIGN_OR_RETURN(const v1::KeyValue count,
                   link_.coordinator().Call(stub, &Stub::AddToKey, arrival));
  // A call that is repeated counts twice, so the count may pass the number of workers.
  if (std::stoi(count.value()) >= assignment_.ranks_by_worker_size()) {
    return link_.coordinator()
        .Call(stub, &Stub::SetKey, about(v1::SetKeyRequest(), "all prepared"))
        .status();
  }
  auto wait = about(v1::GetKeyRequest(), "all prepared");
  wait.set_wait_milliseconds(1000);
  absl::Status status;
  do {
    status = link_.coordinator().Call(stub, &Stub::GetKey, wait).status();
  } while (absl::IsNotFound(status));
  return status;
}

void Attempt::Supervise(std::list<RankProcess>& ranks) {
  constexpr int kPollMilliseconds = 20;
  bool killed = false;
  while (!ranks.empty()) {
    std::vector<pollfd> outputs;
    for (const RankProcess& rank : ranks) outputs.push_back({rank.output_descriptor(), POLLIN, 0});
    poll(outputs.data(), outputs.size(), kPollMilliseconds);

    v1::Report report;
    ranks.remove_if([&](RankProcess& rank) {
      const bool has_ended = rank.Poll(report);
      if (has_ended) heartbeats_.Forget(rank.rank());
      return has_ended;
    });
    for (v1::Failure& failure : *report.mutable_failures())
      failure.set_text(absl::StrCat(RankName(failure.rank()), " ", failure.text()));
    if (heartbeats_.AnyOverdue(SteadyNow())) {
      *report.add_failures() =
          MakeFailure(v1::Failure::STALL,
                      "step_timeout is " + absl::FormatDuration(StepTimeout(assignment_.spec())));
    }
    // If a rank has reported its own failure, or the ranks were killed, their exit codes add
    // nothing.
    if (killed || has_failed_) report.clear_failures();
    if (!killed && (stopped_ || !report.failures().empty())) {
      for (const v1::Position& position : heartbeats_.Positions(SteadyNow()))
        *report.add_positions() = position;
      Stop();
      for (const RankProcess& rank : ranks) rank.Kill();
      killed = true;
    }
    outbox_.Add(report);
  }
}

absl::StatusOr<v1::SendReportResponse> Attempt::TakeReport(int rank, v1::Report report) {
  for (v1::Failure& failure : *report.mutable_failures()) {
    if (failure.kind() == v1::Failure::DAMAGED_COPY) failure = ExplainDamage(failure);
  }
  // A failure in a rank that is being stopped is a consequence of the stop, not a cause.
  if (stopped_) report.clear_failures();
  for (v1::Failure& failure : *report.mutable_failures()) {
    // A rank of -1 marks a failure that belongs to no single rank.
    if (failure.rank() < 0) continue;
    failure.set_text(absl::StrCat(RankName(rank), ": ", failure.text()));
    failure.set_rank(rank);
  }
  for (const v1::CheckpointPart& part : report.parts()) {
    if (!assignment_.checkpoint_folder().empty()) break;
    const Path folder = ShardsFolder(rank) / absl::StrCat(part.checkpoint().step());
    const absl::Status sent = SendShards(link_, name_, part.checkpoint(), folder);
    // The rank would report the error as one that is sure to recur.
    if (absl::IsUnavailable(sent) || absl::IsDataLoss(sent) || absl::IsNotFound(sent)) {
      outbox_.Add(MakeFailure(v1::Failure::STORAGE,
                              absl::StrCat(RankName(rank), ": cannot save the checkpoint of step ",
                                           part.checkpoint().step(), ": ", sent.message())));
    }
    RETURN_IF_ERROR(sent);
  }
  outbox_.Add(report);
  if (!report.failures().empty()) {
    has_failed_ = true;
    Stop();
  }
  v1::SendReportResponse response;
  response.set_pause(pauses_);
  return response;
}

void Attempt::TakeHeartbeat(const v1::Position& position) {
  heartbeats_.Record(position, SteadyNow());
  // A probe of single steps loads its checkpoint again before each.
  if (!assignment_.probe().single_steps().empty()) return;
  if (position.has_progress() && restore_point_ && !has_loaded_.exchange(true))
    restore_point_->DropCopies();
}

absl::StatusOr<v1::LocalFile> Attempt::FetchShard(const v1::FetchShardRequest& request) {
  if (!restore_point_) return absl::FailedPreconditionError("the attempt restores nothing");
  const absl::StatusOr<Path> path = restore_point_->Fetch(request.shard(), request.blocks());
  if (absl::IsUnavailable(path.status()))
    outbox_.Add(FailureOf(Within("cannot fetch the checkpoint", path.status())));
  if (absl::IsDataLoss(path.status())) {
    outbox_.Add(MakeFailure(v1::Failure::DAMAGED_CHECKPOINT,
                            absl::StrCat("a shard is damaged: ", path.status().message())));
  }
  RETURN_IF_ERROR(path.status());
  v1::LocalFile file;
  file.set_location(path->string());
  return file;
}

v1::Failure Attempt::ExplainDamage(const v1::Failure& damage) const {
  if (inputs_ && damage.location() != kRestorePointLocation) return inputs_->Distrust(damage);
  // A copy's blocks were sound when they arrived, so their damage says nothing of the checkpoint.
  const bool is_stored = restore_point_ && restore_point_->is_on_shared_storage();
  return MakeFailure(is_stored ? v1::Failure::DAMAGED_CHECKPOINT : v1::Failure::STORAGE,
                     "a shard is damaged: " + damage.text());
}

void Attempt::TellOfOutage(const absl::Status& outage) {
  const absl::Time now = absl::Now();
  const int64_t seconds = absl::ToUnixSeconds(now);
  if (seconds - last_outage_.exchange(seconds) < 60) return;
  v1::Report report;
  v1::LogLine& line = *report.add_logs();
  *line.mutable_time() = ToProto(now);
  line.set_rank(assignment_.ranks(0).rank());
  line.set_text(absl::StrCat("worker ", context_.name, " keeps trying, as ", outage.message()));
  LOG(WARNING) << line.text();
  outbox_.Add(report);
}

Path Attempt::ShardsFolder(int rank) const { return scratch_ / absl::StrCat("shards-", rank); }

std::string Attempt::RankName(int rank) const {
  return absl::StrCat("rank ", rank, " on worker ", context_.name);
}

}  // namespace lockstep
