#include "client/commands.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <map>
#include <ranges>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/export/export.h"
#include "client/export/export_folder.h"
#include "client/job/job_file.h"
#include "client/profile.h"
#include "client/service.h"
#include "client/tensorboard.h"
#include "client/watching.h"
#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/io/openssl.h"
#include "common/spec/job_state.h"
#include "common/spec/rank_program.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/version.h"
#include "display/format.h"
#include "display/report.h"

namespace lockstep {
namespace {

bool CanCheckHere(const JobFile& job) { return job.data_roots.empty() && RankProgram().ok(); }

// Checks the job with this host's engine. Prints all of the job's warnings, and returns them in the
// plan.
absl::StatusOr<v1::Plan> CheckHere(const JobFile& job, bool estimate) {
  const std::vector<v1::LocalFile> files = job.inputs.files();
  v1::CheckTask task;
  task.set_estimate(estimate);
  task.mutable_runs()->Assign(job.plan.runs.begin(), job.plan.runs.end());
  task.mutable_files()->Assign(files.begin(), files.end());
  ASSIGN_OR_RETURN(const v1::CheckResult result, CheckWithEngine(task));
  ASSIGN_OR_RETURN(v1::Plan plan, PlanOf(result));
  plan.mutable_warnings()->Add(job.plan.warnings.begin(), job.plan.warnings.end());
  plan.mutable_warnings()->Add(job.inputs.warnings().begin(), job.inputs.warnings().end());
  Warn(plan.warnings());
  return plan;
}

// As CheckHere, but has a worker check the job, whose files must have been uploaded.
absl::StatusOr<v1::Plan> CheckOnWorker(const JobFile& job, const v1::CreateJobRequest& request,
                                       const Service& service, bool estimate) {
  ASSIGN_OR_RETURN(v1::Plan plan, service->Plan(request, estimate));
  plan.mutable_warnings()->Add(job.inputs.warnings().begin(), job.inputs.warnings().end());
  Warn(plan.warnings());
  return plan;
}

absl::StatusOr<v1::CreateJobRequest> Upload(const JobFile& job, const Service& service,
                                            const Arguments& arguments) {
  v1::CreateJobRequest request;
  *request.mutable_spec() = job.spec;
  request.set_team(arguments.team);
  ASSIGN_OR_RETURN(*request.mutable_worker(), service.OwnWorker());
  RETURN_IF_ERROR(service->Upload(job.inputs.files(), request));
  return request;
}

void WarnOfReplacedInput(const JobFile& job, const Path& out) {
  if (out.empty() || job.plan.runs.size() > 1) return;
  for (const v1::LocalFile& file : job.inputs.files()) {
    const Path location = file.location();
    std::error_code absent;
    const Path name = location.filename();
    if ((name == kWholeFile || name == kIndexFile || name == kAdapterWeightsFile) &&
        equivalent(absolute(location).parent_path(), out, absent)) {
      Warn(std::array{absl::StrCat("--out will replace the initial weights in ", file.path(),
                                   "; to keep them, stop the job and name another folder")});
    }
  }
}

absl::StatusOr<v1::Job> CheckAndSubmit(const JobFile& job, const Service& service,
                                       const Arguments& arguments) {
  // A local worker starts while the job is checked.
  RETURN_IF_ERROR(service.StartWorker(job.plan.runs, arguments));
  absl::StatusOr<v1::Plan> checked = v1::Plan();
  if (CanCheckHere(job)) checked = CheckHere(job, /*estimate=*/false);
  RETURN_IF_ERROR(checked.status());
  RETURN_IF_ERROR(CheckOutFolder(arguments, job.plan.runs));
  WarnOfReplacedInput(job, arguments.folder);
  ASSIGN_OR_RETURN(v1::CreateJobRequest request, Upload(job, service, arguments));
  if (!CanCheckHere(job)) checked = CheckOnWorker(job, request, service, /*estimate=*/false);
  if (!absl::IsFailedPrecondition(checked.status())) RETURN_IF_ERROR(checked.status());
  request.set_is_checked(checked.ok());
  if (checked.ok()) {
    *request.mutable_warnings() = checked->warnings();
    *request.mutable_checkpoint_bytes() = checked->checkpoint_bytes();
    *request.mutable_arithmetic() = checked->arithmetic();
  } else {
    request.mutable_warnings()->Add(job.inputs.warnings().begin(), job.inputs.warnings().end());
  }
  ASSIGN_OR_RETURN(const v1::Job created, service->Create(request));
  // The check's own warnings have been printed, if there was a check.
  Warn(created.warnings() | std::views::filter([&](const std::string& warning) {
         return !checked.ok() || std::ranges::count(checked->warnings(), warning) == 0;
       }));
  return created;
}

absl::StatusOr<v1::ListJobsRequest> FilterOf(const Arguments& arguments) {
  v1::ListJobsRequest filter;
  filter.set_team(arguments.team);
  for (const std::string& name : arguments.states) {
    v1::State state = v1::STATE_UNSPECIFIED;
    if (!v1::State_Parse(absl::AsciiStrToUpper(absl::StripAsciiWhitespace(name)), &state))
      return BadInput("--state is ", name,
                      "; give queued, running, succeeded, failed or cancelled");
    filter.add_states(state);
  }
  for (const std::string& label : arguments.labels) {
    const size_t equals = label.find('=');
    if (equals == std::string::npos ||
        !filter.mutable_labels()
             ->try_emplace(label.substr(0, equals), label.substr(equals + 1))
             .second)
      return BadInput("--label ", label, ": write it as key=value, with each key once");
  }
  return filter;
}

// Writes the event files of --tensorboard. With --follow, it updates them until the job has ended.
absl::Status WriteEventFiles(const Arguments& arguments, const Service& service, v1::Job job) {
  // The attempt and the step at which each run's file was last written.
  std::map<std::string, std::pair<int, int>> written;
  while (true) {
    const absl::Time start = absl::Now();
    for (const v1::Run& run : job.runs()) {
      const std::pair now(run.attempts(), run.step());
      if (!arguments.run.empty() && run.name() != arguments.run) continue;
      if (written.contains(run.name()) && written[run.name()] == now) continue;
      ASSIGN_OR_RETURN(const auto metrics, service->Metrics(job.id(), run.name()));
      RETURN_IF_ERROR(WriteTensorBoard(job, run, metrics, arguments.folder));
      written[run.name()] = now;
    }
    if (!arguments.follow || IsFinal(job.state())) return absl::OkStatus();
    // An update reads all of a run's steps, so a long run is updated less often.
    absl::SleepFor(std::max(absl::Milliseconds(500), 10 * (absl::Now() - start)));
    ASSIGN_OR_RETURN(job, service->Get(arguments.id));
  }
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, CheckAndSubmit(file, service, arguments));
  return FollowAndReport(arguments, service, job);
}

absl::StatusOr<ExitCode> ResumeCommand(const Arguments& arguments) {
  v1::ResumeJobRequest request;
  request.set_id(arguments.id);
  request.set_run(arguments.run);
  request.set_allow_other_numerics(arguments.allow_other_numerics);
  request.set_allow_changed_data(arguments.allow_changed_data);
  if (arguments.steps) request.set_steps(*arguments.steps);
  if (arguments.mesh) {
    ASSIGN_OR_RETURN(*request.mutable_mesh(), ParseMesh(*arguments.mesh));
  }
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job before, service->Get(arguments.id));
  std::vector<v1::JobSpec> runs;
  for (const v1::Run& run : before.runs()) runs.push_back(run.spec());
  if (service.local && request.has_mesh()) {
    ASSIGN_OR_RETURN(const int chosen, FindRun(before, arguments.run));
    *runs[chosen].mutable_mesh() = WithAllAxes(request.mesh());
    RETURN_IF_ERROR(Within("a resume keeps the cut", CheckRun(runs[chosen])));
  }
  RETURN_IF_ERROR(service.StartWorker(runs, arguments));
  RETURN_IF_ERROR(CheckOutFolder(arguments, runs));
  ASSIGN_OR_RETURN(*request.mutable_worker(), service.OwnWorker());
  ASSIGN_OR_RETURN(const v1::Job job, service->Resume(request));
  Warn(job.warnings() | std::views::drop(before.warnings_size()));
  return FollowAndReport(arguments, service, job);
}

absl::StatusOr<ExitCode> SubmitCommand(const Arguments& arguments) {
  if (arguments.access.coordinator.empty()) {
    return BadInput(
        "submit needs --coordinator HOST:PORT or LOCKSTEP_COORDINATOR; "
        "`lockstep run` works without one");
  }
  ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job_file, arguments.settings));
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, CheckAndSubmit(file, service, arguments));
  return Print<v1::Job>(arguments, job, [](const v1::Job& made) { return made.id() + "\n"; });
}

absl::StatusOr<ExitCode> PlanCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile file,
                   ReadJobFile(arguments.job_file, arguments.settings, JobUse::kPlanning));
  if (CanCheckHere(file)) {
    ASSIGN_OR_RETURN(const v1::Plan plan, CheckHere(file, /*estimate=*/true));
    return Print(arguments, plan, PlanText);
  }
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  // A check takes no slot, so a local worker with one CPU slot is enough.
  std::vector<v1::JobSpec> runs = file.plan.runs;
  for (v1::JobSpec& run : runs) {
    *run.mutable_mesh() = WithAllAxes({});
    run.set_device(v1::CPU);
  }
  RETURN_IF_ERROR(service.StartWorker(runs, arguments));
  ASSIGN_OR_RETURN(const v1::CreateJobRequest request, Upload(file, service, arguments));
  ASSIGN_OR_RETURN(const v1::Plan plan, CheckOnWorker(file, request, service, /*estimate=*/true));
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
  Warn(job.warnings());
  return Print(arguments, job, JobText);
}

absl::StatusOr<ExitCode> ListCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::ListJobsRequest filter, FilterOf(arguments));
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse list, service->Jobs(filter));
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
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  // TensorBoard gets all runs unless one is named.
  if (!arguments.run.empty()) RETURN_IF_ERROR(FindRun(job, arguments.run).status());
  if (job.has_origin())
    std::cerr << job.id() << " is " << OriginText(job.origin())
              << ", which has the earlier steps\n";
  if (!arguments.folder.empty()) {
    RETURN_IF_ERROR(WriteEventFiles(arguments, service, job));
    std::cerr << "wrote " << (Path(arguments.folder) / job.id()).string() << '\n';
    return PrintNothing(arguments);
  }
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

absl::StatusOr<ExitCode> ProfileCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  const std::string path = arguments.file.empty() ? arguments.id + ".json" : arguments.file;
  RETURN_IF_ERROR(WriteProfile(*service.connection, arguments.id, arguments.run, path));
  std::cerr << "wrote " << path << '\n';
  return PrintNothing(arguments);
}

absl::StatusOr<ExitCode> ReportCommand(const Arguments& arguments) {
  if (arguments.json) return BadInput("a report is HTML; `lockstep status --json` has its facts");
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  ASSIGN_OR_RETURN(const std::string page,
                   ReportPage(*service.connection, job, /*is_served=*/false));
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
  return PrintNothing(arguments);
}

absl::StatusOr<ExitCode> ExportCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, service->Get(arguments.id));
  ASSIGN_OR_RETURN(const int run, FindRun(job, arguments.run));
  std::optional<int> step = arguments.step;
  if (arguments.best) {
    ASSIGN_OR_RETURN(step, BestStep(job.runs(run)));
  }
  const ExportFormat format = arguments.format == "sliced"    ? ExportFormat::kSliced
                              : arguments.format == "sharded" ? ExportFormat::kSharded
                                                              : ExportFormat::kConsolidated;
  ASSIGN_OR_RETURN(const Exported exported, Export(*service.connection, job, run, arguments.folder,
                                                   {.format = format,
                                                    .exclude = arguments.exclude,
                                                    .max_file_bytes = arguments.max_shard_size,
                                                    .step = step,
                                                    .dtype = arguments.dtype,
                                                    .merges = arguments.merge}));
  Warn(exported.warnings);
  std::cerr << "exported run " << job.runs(run).name() << " at step " << exported.step << " to "
            << arguments.folder << '\n';
  if (arguments.json) std::cout << JsonText(job.runs(run));
  return ExitCode::kDone;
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
  StartOpenSsl();
  absl::StatusOr<ExitCode> result = command(arguments);
  if (result.ok() && !std::cout.flush()) {
    result = absl::DataLossError("cannot write to standard output");
  }
  if (result.ok()) return static_cast<int>(*result);
  const absl::Status& error = result.status();
  std::cerr << "lockstep: " << error.message() << '\n';
  const bool is_usage = absl::IsInvalidArgument(error) || absl::IsNotFound(error) ||
                        absl::IsFailedPrecondition(error) || absl::IsPermissionDenied(error) ||
                        absl::IsAlreadyExists(error);
  return static_cast<int>(is_usage ? ExitCode::kBadInput : ExitCode::kFailed);
}

}  // namespace lockstep
