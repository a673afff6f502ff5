#include "client/commands.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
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

absl::Status StartLocalWorker(LocalCluster& local, const JobPlan& plan) {
  int slots = 1;
  std::set<v1::Device> devices;
  for (const v1::JobSpec& run : plan.runs) {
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
absl::StatusOr<v1::Job> Follow(Connection& connection, const std::string& id, bool owns_job) {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);

  Progress progress;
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
    RETURN_IF_ERROR(Export(connection, job, run, folder, ExportOptions()));
    ASSIGN_OR_RETURN(const auto metrics, connection.Metrics(job.id(), job.runs(run).name()));
    RETURN_IF_ERROR(WriteFile(folder / "metrics.csv", MetricsCsv(metrics)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  // The worker starts while the job is checked.
  if (service.local) RETURN_IF_ERROR(StartLocalWorker(*service.local, file.plan));
  RETURN_IF_ERROR(CheckAndWarn(file).status());
  if (!arguments.folder.empty()) {
    absl::Status usable = MakeFolder(arguments.folder);
    if (usable.ok()) usable = AtomicFile::Create(Path(arguments.folder) / "metrics.csv").status();
    if (!usable.ok()) return BadInput("--out: ", usable.message());
  }
  std::string worker;
  if (service.local) {
    ASSIGN_OR_RETURN(worker, service.local->AwaitWorker(*service.connection));
  }

  ASSIGN_OR_RETURN(v1::Job job, service->Submit(file.spec, file.files, worker));
  std::cerr << absl::StrCat("job ", job.id(), ", seed ", job.seed(), "\n");
  ASSIGN_OR_RETURN(job, Follow(*service.connection, job.id(), service.local != nullptr));
  Print(arguments, job, JobText);
  if (job.state() == v1::SUCCEEDED && !arguments.folder.empty()) {
    RETURN_IF_ERROR(Within("the job is kept, and `lockstep export` can try again, but --out failed",
                           WriteResults(*service.connection, job, arguments.folder)));
  }
  return Outcome(job);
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
  ASSIGN_OR_RETURN(const v1::Job job, Follow(*service.connection, arguments.id, false));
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

absl::StatusOr<ExitCode> MemoryCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::MemoryProfile profile,
                   service->Memory(arguments.id, arguments.run, arguments.stage));
  return Print(arguments, profile, MemoryText);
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
                          .max_file_bytes = arguments.max_shard_size}));
  std::cerr << "exported run " << job.runs(run).name() << " to " << arguments.folder << '\n';
  if (arguments.json) std::cout << JsonText(job.runs(run));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> WorkersCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, service->Workers());
  return Print(arguments, list, WorkersText);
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
