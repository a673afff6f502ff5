#include "worker/attempt.h"

#include <poll.h>

#include <vector>

#include "absl/log/log.h"
#include "common/file_client.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/rank_server.h"

namespace lockstep {

Attempt::Attempt(const Site& site, const std::string& lease, v1::Assignment assignment,
                 std::function<void(const absl::Status&)> on_lost)
    : site_(site),
      assignment_(std::move(assignment)),
      scratch_(site.scratch_root / RandomHex()),
      stopped_(assignment_.stop()) {
  v1::ReportAttemptRequest envelope;
  envelope.set_lease_id(lease);
  envelope.set_attempt_id(assignment_.attempt_id());
  thread_ = std::thread(&Attempt::Run, this, std::move(envelope), std::move(on_lost));
}

Attempt::~Attempt() {
  Stop();
  thread_.join();
}

void Attempt::Run(const v1::ReportAttemptRequest& envelope,
                  std::function<void(const absl::Status&)> on_lost) {
  LOG(INFO) << "attempt " << assignment_.attempt_id() << " starts with " << assignment_.ranks_size()
            << " ranks here";
  Outbox outbox(site_.coordinator, envelope, scratch_, stopped_, std::move(on_lost));
  if (const absl::Status status = Execute(outbox); !status.ok()) {
    v1::Report report;
    report.add_failures(ValidUtf8(Within("worker " + site_.name, status).message()));
    outbox.Add(report);
  }
  LOG(INFO) << "attempt " << assignment_.attempt_id() << " has no ranks left";
}

absl::Status Attempt::Execute(Outbox& outbox) {
  ASSIGN_OR_RETURN(v1::RankTask task, PrepareTask());
  RankServer server(site_.coordinator, [&](int rank, v1::Report report) {
    for (std::string& failure : *report.mutable_failures()) {
      failure = absl::StrCat(RankName(rank), ": ", failure);
    }
    outbox.Add(report);
  });
  std::list<RankProcess> ranks;
  for (const v1::Assignment::Rank& rank : assignment_.ranks()) {
    task.set_rank(rank.rank());
    task.set_slot(rank.slot());
    ASSIGN_OR_RETURN(const File socket, server.Connect());
    ASSIGN_OR_RETURN(RankProcess process, RankProcess::Start(site_.rank_program, task, socket));
    ranks.push_back(std::move(process));
  }
  Supervise(ranks, outbox);
  return absl::OkStatus();
}

absl::StatusOr<v1::RankTask> Attempt::PrepareTask() {
  RETURN_IF_ERROR(MakeFolder(scratch_));
  v1::RankTask task;
  task.set_attempt_id(assignment_.attempt_id());
  *task.mutable_spec() = assignment_.spec();
  task.set_address(assignment_.address());
  task.set_observe(assignment_.observe());
  task.set_scratch_folder(scratch_.string());
  if (!assignment_.served_rendezvous()) task.set_rendezvous_file((scratch_ / "meet").string());

  FileClient files(site_.coordinator);
  for (const v1::InputFile& input : assignment_.inputs()) {
    const auto download = [&](ByteSink sink) {
      return files.Download(input.digest(), [&](std::string_view bytes) {
        return stopped_ ? absl::CancelledError("stopped") : sink(bytes);
      });
    };
    if (!site_.cache.Find(input.digest()).ok()) {
      RETURN_IF_ERROR(Within("cannot fetch " + (Path(input.path()) / input.member()).string(),
                             site_.cache.Put(input.digest(), download)));
    }
    ASSIGN_OR_RETURN(const Path location, site_.cache.Find(input.digest()));
    v1::LocalFile& file = *task.add_files();
    file.set_path(input.path());
    file.set_member(input.member());
    file.set_location(location.string());
  }
  return task;
}

void Attempt::Supervise(std::list<RankProcess>& ranks, Outbox& outbox) {
  constexpr int kPollMilliseconds = 20;
  bool killed = false;
  while (!ranks.empty()) {
    std::vector<pollfd> outputs;
    for (const RankProcess& rank : ranks) outputs.push_back({rank.output_descriptor(), POLLIN, 0});
    poll(outputs.data(), outputs.size(), kPollMilliseconds);

    v1::Report report;
    ranks.remove_if([&](RankProcess& rank) {
      const std::optional<absl::Status> end = rank.Poll(report);
      if (end && !end->ok() && !killed) {
        report.add_failures(absl::StrCat(RankName(rank.rank()), " ", end->message()));
      }
      return end.has_value();
    });
    if (!killed && (stopped_ || !report.failures().empty())) {
      // The coordinator ignores this if it asked for the stop.
      report.add_failures(absl::StrCat("worker ", site_.name, " was stopped"));
      Stop();
      for (const RankProcess& rank : ranks) rank.Kill();
      killed = true;
    }
    outbox.Add(report);
  }
}

std::string Attempt::RankName(int rank) const {
  return absl::StrCat("rank ", rank, " on worker ", site_.name);
}

}  // namespace lockstep
