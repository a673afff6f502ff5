#include "client/commands.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <set>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "client/connection.h"
#include "client/export.h"
#include "client/format.h"
#include "client/job_file.h"
#include "client/local_cluster.h"
#include "client/progress.h"
#include "client/report.h"
#include "common/job_state.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "common/version.h"

namespace lockstep {
namespace {

std::atomic<bool> interrupted = false;

// The coordinator that was named, or else the local one.
struct Service {
  std::unique_ptr<LocalCluster> local;
  std::unique_ptr<Connection> connection;

  Connection* operator->() const { return connection.get(); }
};

absl::StatusOr<Path> StateFolder(const Arguments& arguments) {
  if (!arguments.state_dir.empty()) return arguments.state_dir;
  for (const auto& [variable, below] :
       {std::pair{"XDG_STATE_HOME", "lockstep"}, {"HOME", ".local/state/lockstep"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return Path(value) / below;
  }
  return BadInput("HOME is not set; give --state-dir for local jobs");
}

absl::StatusOr<Service> Connect(const Arguments& arguments) {
  Service service;
  std::string address = arguments.coordinator;
  if (address.empty()) {
    ASSIGN_OR_RETURN(const Path folder, StateFolder(arguments));
    ASSIGN_OR_RETURN(service.local, LocalCluster::Join(folder));
    address = service.local->address();
  } else if (!absl::StrContains(address, ':') || absl::StrContains(address, "://")) {
    return BadInput("the coordinator's address is ", address, "; give HOST:PORT");
  }
  service.connection = std::make_unique<Connection>(address);
  return service;
}

template <typename Resource>
ExitCode Print(const Arguments& arguments, const Resource& resource,
               std::string (*as_text)(const Resource&)) {
  std::cout << (arguments.json ? JsonText(resource) : as_text(resource)) << std::flush;
  return ExitCode::kDone;
}

ExitCode Outcome(const v1::Job& job) {
  if (job.state() != v1::SUCCEEDED) return ExitCode::kFailed;
  return job.verdict() > v1::EQUIVALENT ? ExitCode::kRunsDiffer : ExitCode::kDone;
}

absl::StatusOr<v1::Plan> CheckAndWarn(const JobFile& job, bool estimate = false) {
  ASSIGN_OR_RETURN(v1::Plan plan, CheckWithEngine(job, estimate));
  for (const std::string& warning : plan.warnings()) std::cerr << "warning: " << warning << '\n';
  return plan;
}

absl::Status StartLocalWorker(LocalCluster& local, std::span<const v1::JobSpec> runs) {
  int slots = 1;
  std::set<v1::Device> devices;
  for (const v1::JobSpec& run : runs) {
    slots = std::max(slots, RankCount(run.mesh()));
    if (run.device() != v1::DEVICE_UNSPECIFIED) devices.insert(run.device());
  }
  constexpr int kMaxLocalRanks = 64;
  if (slots > kMaxLocalRanks) {
    return BadInput("mesh: a local job has at most ", kMaxLocalRanks, " ranks, and this one has ",
                    slots, "; submit it to a coordinator");
  }
  if (devices.size() > 1) {
    return BadInput(
        "device: a local job runs on one kind; to compare cpu with cuda, submit it to "
        "a coordinator that has a worker of each");
  }
  return local.StartWorker(slots, devices.empty() ? v1::DEVICE_UNSPECIFIED : *devices.begin());
}

// Shows progress until the job is final. The first Ctrl-C cancels the job or detaches from it; a
// second ends the client at once.
absl::StatusOr<v1::Job> Follow(Connection& connection, const std::string& id, bool owns_job,
                               const v1::Job& known) {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);

  Progress progress(known);
  const auto show = [&](const v1::Job& job) { progress.Show(job); };
  absl::StatusOr<v1::Job> job = connection.Watch(id, show, [] { return interrupted.load(); });
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  if (!absl::IsCancelled(job.status())) return job;
  if (!owns_job) {
    return absl::CancelledError(
        absl::StrCat("detached; ", id, " goes on. Use `lockstep watch` or `lockstep cancel`"));
  }
  RETURN_IF_ERROR(connection.Cancel(id).status());
  return connection.Watch(id, show, [] { return false; });
}

absl::Status WriteResults(Connection& connection, const v1::Job& job, const Path& root) {
  for (int run = 0; run < job.runs_size(); ++run) {
    const Path folder = job.runs_size() == 1 ? root : root / job.runs(run).name();
    // A script's trace has no weights or losses.
    if (!Saves(job.runs(run))) continue;
    RETURN_IF_ERROR(Export(connection, job, run, folder, ExportOptions()));
    ASSIGN_OR_RETURN(const auto metrics, connection.Metrics(job.id(), job.runs(run).name()));
    RETURN_IF_ERROR(WriteFile(folder / "metrics.csv", MetricsCsv(metrics)));
  }
  return absl::OkStatus();
}

// So that a job does not run for hours and then find nowhere to write.
absl::Status CheckOutFolder(const Arguments& arguments) {
  if (arguments.folder.empty()) return absl::OkStatus();
  absl::Status usable = MakeFolder(arguments.folder);
  if (usable.ok()) usable = AtomicFile::Create(Path(arguments.folder) / "metrics.csv").status();
  return usable.ok() ? usable : BadInput("--out: ", usable.message());
}

// The name of the worker to which a job is confined: the local one, or none.
absl::StatusOr<std::string> OwnWorker(const Service& service) {
  return service.local ? service.local->AwaitWorker(*service.connection) : std::string();
}

absl::StatusOr<ExitCode> SeeThrough(const Arguments& arguments, const Service& service,
                                    const v1::Job& queued) {
  std::cerr << absl::StrCat("job ", queued.id(), ", seed ", queued.seed(), "\n");
  ASSIGN_OR_RETURN(const v1::Job job,
                   Follow(*service.connection, queued.id(), service.local != nullptr, queued));
  Print(arguments, job, JobText);
  if (job.state() == v1::SUCCEEDED && !arguments.folder.empty()) {
    RETURN_IF_ERROR(Within("the job is kept, and `lockstep export` can try again, but --out failed",
                           WriteResults(*service.connection, job, arguments.folder)));
  }
  return Outcome(job);
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  // The worker starts while the job is checked.
  if (service.local) RETURN_IF_ERROR(StartLocalWorker(*service.local, file.plan.runs));
  RETURN_IF_ERROR(CheckAndWarn(file).status());
  RETURN_IF_ERROR(CheckOutFolder(arguments));
  ASSIGN_OR_RETURN(const std::string worker, OwnWorker(service));
  ASSIGN_OR_RETURN(const v1::Job job, service->Submit(file.spec, file.files, worker));
  return SeeThrough(arguments, service, job);
}

absl::StatusOr<ExitCode> ResumeCommand(const Arguments& arguments) {
  v1::ResumeJobRequest request;
  request.set_id(arguments.id);
  request.set_run(arguments.run);
  request.set_allow_other_numerics(arguments.allow_other_numerics);
  if (arguments.steps) request.set_steps(*arguments.steps);
  if (arguments.mesh) {
    ASSIGN_OR_RETURN(*request.mutable_mesh(), ParseMesh(*arguments.mesh));
  }
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job before, service->Get(arguments.id));
  if (service.local) {
    ASSIGN_OR_RETURN(const int chosen, FindRun(before, arguments.run));
    std::vector<v1::JobSpec> runs;
    for (const v1::Run& run : before.runs()) runs.push_back(run.spec());
    if (request.has_mesh()) {
      *runs[chosen].mutable_mesh() = WithAllAxes(request.mesh());
      RETURN_IF_ERROR(Within("a resume keeps the cut", CheckRun(runs[chosen])));
    }
    RETURN_IF_ERROR(StartLocalWorker(*service.local, runs));
  }
  RETURN_IF_ERROR(CheckOutFolder(arguments));
  ASSIGN_OR_RETURN(*request.mutable_worker(), OwnWorker(service));
  ASSIGN_OR_RETURN(const v1::Job job, service->Resume(request));
  for (const std::string& warning : job.warnings() | std::views::drop(before.warnings_size()))
    std::cerr << "warning: " << warning << '\n';
  return SeeThrough(arguments, service, job);
}

absl::StatusOr<ExitCode> SubmitCommand(const Arguments& arguments) {
  if (arguments.coordinator.empty()) {
    return BadInput(
        "submit needs --coordinator HOST:PORT or LOCKSTEP_COORDINATOR; "
        "`lockstep run` works without one");
  }
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  RETURN_IF_ERROR(CheckAndWarn(file).status());
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Submit(file.spec, file.files, ""));
  return Print<v1::Job>(arguments, job, [](const v1::Job& made) { return made.id() + "\n"; });
}

absl::StatusOr<ExitCode> PlanCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  ASSIGN_OR_RETURN(const v1::Plan plan, CheckAndWarn(file, /*estimate=*/true));
  return Print(arguments, plan, PlanText);
}

absl::StatusOr<ExitCode> WatchCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, Follow(*service.connection, arguments.id, false, {}));
  Print(arguments, job, JobText);
  return Outcome(job);
}

absl::StatusOr<ExitCode> StatusCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  return Print(arguments, job, JobText);
}

absl::StatusOr<ExitCode> ListCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse list, service->Jobs());
  return Print(arguments, list, JobsText);
}

absl::StatusOr<ExitCode> LogsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  const auto as_text = [](const v1::ListLogsResponse& page) {
    std::string text;
    for (const v1::LogLine& line : page.lines()) text += LogText(line);
    return text;
  };
  for (std::string token;; absl::SleepFor(absl::Milliseconds(200))) {
    ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
    ASSIGN_OR_RETURN(const v1::ListLogsResponse page, service->Logs(arguments.id, token));
    if (token.empty() || !page.lines().empty()) {
      Print<v1::ListLogsResponse>(arguments, page, as_text);
    }
    if (!arguments.follow || IsFinal(job.state())) return ExitCode::kDone;
    token = page.follow_token();
  }
}

absl::StatusOr<ExitCode> MetricsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const auto metrics, service->Metrics(arguments.id, arguments.run));
  return Print(arguments, metrics, MetricsCsv);
}

absl::StatusOr<ExitCode> EventsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListEventsResponse list, service->Events(arguments.id));
  return Print(arguments, list, EventsText);
}

absl::StatusOr<ExitCode> CheckpointsCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const auto list, service->Checkpoints(arguments.id, arguments.run));
  return Print(arguments, list, CheckpointsText);
}

absl::StatusOr<ExitCode> MemoryCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::MemoryProfile profile,
                   service->Memory(arguments.id, arguments.run, arguments.stage));
  return Print(arguments, profile, MemoryText);
}

absl::StatusOr<ExitCode> ReportCommand(const Arguments& arguments) {
  if (arguments.json) return BadInput("a report is HTML; `lockstep status --json` has its facts");
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  ASSIGN_OR_RETURN(const std::string page, ReportPage(*service.connection, job));
  if (arguments.file.empty() && isatty(STDOUT_FILENO) == 0) {
    std::cout << page;
    return ExitCode::kDone;
  }
  const std::string path = arguments.file.empty() ? job.id() + ".html" : arguments.file;
  RETURN_IF_ERROR(WriteFile(path, page));
  std::cerr << "wrote " << path << '\n';
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> CancelCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  RETURN_IF_ERROR(service->Cancel(arguments.id).status());
  ASSIGN_OR_RETURN(const v1::Job job,
                   service->Watch(arguments.id, [](const v1::Job&) {}, [] { return false; }));
  return Print(arguments, job, JobText);
}

absl::StatusOr<ExitCode> DeleteCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  RETURN_IF_ERROR(service->Delete(arguments.id));
  if (arguments.json) std::cout << "{}\n";
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> ExportCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  ASSIGN_OR_RETURN(const int run, FindRun(job, arguments.run));
  const ExportFormat format = arguments.format == "sliced"    ? ExportFormat::kSliced
                              : arguments.format == "sharded" ? ExportFormat::kSharded
                                                              : ExportFormat::kConsolidated;
  RETURN_IF_ERROR(Export(*service.connection, job, run, arguments.folder,
                         {.format = format,
                          .exclude = arguments.exclude,
                          .max_file_bytes = arguments.max_shard_size,
                          .step = arguments.step}));
  std::cerr << "exported run " << job.runs(run).name() << " to " << arguments.folder << '\n';
  if (arguments.json) std::cout << JsonText(job.runs(run));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> WorkersCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, service->Workers());
  return Print(arguments, list, WorkersText);
}

absl::StatusOr<ExitCode> DrainCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(v1::Worker worker, service->Drain(arguments.worker));
  if (worker.busy_slots() > 0) std::cerr << "waiting for its runs to save and move\n";
  for (absl::Time seen = absl::Now(); worker.busy_slots() > 0 && worker.draining();) {
    absl::SleepFor(absl::Milliseconds(100));
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, service->Workers());
    const auto found = std::ranges::find(list.workers(), arguments.worker, &v1::Worker::name);
    if (found != list.workers().end()) std::tie(worker, seen) = std::pair(*found, absl::Now());
    // A coordinator that has restarted lists a worker only once it is back.
    if (absl::Now() - seen > absl::Seconds(75))
      return absl::UnavailableError(arguments.worker + " left before its runs had moved");
  }
  return Print(arguments, worker, WorkerText);
}

absl::StatusOr<ExitCode> UncordonCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Worker worker, service->Uncordon(arguments.worker));
  return Print(arguments, worker, WorkerText);
}

absl::StatusOr<ExitCode> VersionCommand(const Arguments& arguments) {
  std::cout << (arguments.json ? absl::StrCat(R"({"version": ")", kVersion, "\"}\n")
                               : absl::StrCat("lockstep ", kVersion, "\n"));
  return ExitCode::kDone;
}

int Execute(Command& command, const Arguments& arguments) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  AllowManyOpenFiles();
  absl::StatusOr<ExitCode> result = command(arguments);
  if (result.ok() && !std::cout.flush()) {
    result = absl::DataLossError("cannot write to standard output");
  }
  if (result.ok()) return static_cast<int>(*result);
  const absl::Status& error = result.status();
  std::cerr << "lockstep: " << error.message() << '\n';
  const bool is_usage = absl::IsInvalidArgument(error) || absl::IsNotFound(error) ||
                        absl::IsFailedPrecondition(error);
  return static_cast<int>(is_usage ? ExitCode::kBadInput : ExitCode::kFailed);
}

}  // namespace lockstep
