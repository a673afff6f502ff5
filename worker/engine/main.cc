// The rank program. Workers and clients start it; see rank.proto for what each mode reads and
// writes.
#include <c10/core/DefaultDtype.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <set>
#include <thread>

#include "absl/log/initialize.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/spec/failure.h"
#include "common/spec/job_plan.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "lockstep/v1/rank.pb.h"
#include "worker/engine/comm/timeline.h"
#include "worker/engine/device/device.h"
#include "worker/engine/job/auditor.h"
#include "worker/engine/job/recording.h"
#include "worker/engine/job/trainer.h"
#include "worker/engine/plan/estimate.h"
#include "worker/engine/worker_link.h"

namespace lockstep {
namespace {

// A broken connection is most often the echo of another rank's end, which should be reported first.
constexpr absl::Duration kEchoDelay = absl::Seconds(3);

// The errors of CUDA's libraries share no type, and an operator's lose theirs as it is named.
v1::Failure Diagnose(std::string_view text) {
  // Hints on debugging LibTorch follow the line of any error of CUDA.
  text = text.substr(0, text.find('\n', text.find("CUDA error")));
  const auto says = [&](const char* words) { return absl::StrContains(text, words); };
  if (says("_ALLOC_FAILED") || says("CUDA error: out of memory"))
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, text);
  const bool is_of_device = says("CUDA error") || says("cuDNN error");
  const bool is_of_job = says("_NOT_SUPPORTED") || says("device-side assert triggered");
  return MakeFailure(is_of_device && !is_of_job ? v1::Failure::CRASH : v1::Failure::PERMANENT,
                     text);
}

std::optional<v1::Failure> Catching(int rank, absl::FunctionRef<absl::Status()> work) {
  try {
    const absl::Status status = work();
    if (status.ok()) return std::nullopt;
    return MakeFailure(v1::Failure::PERMANENT, status.message());
  } catch (const CommunicationError& error) {
    absl::SleepFor(kEchoDelay);
    return MakeFailure(v1::Failure::LOST_TOUCH,
                       absl::StrCat("lost touch with another rank: ", error.what()));
  } catch (const WrongResult& error) {
    v1::Failure failure = MakeFailure(
        error.would_recur() ? v1::Failure::PERMANENT : v1::Failure::WRONG_RESULT, error.what());
    if (!error.rank()) failure.set_rank(-1);
    // The rank that is at fault tells of it, so that its worker names it.
    if (error.rank() && error.rank() != rank) absl::SleepFor(absl::InfiniteDuration());
    return failure;
  } catch (const c10::OutOfMemoryError& error) {
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, "out of memory");
  } catch (const c10::Error& error) {
    return Diagnose(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return Diagnose(error.what());
  }
}

Inputs InputsOf(const google::protobuf::RepeatedPtrField<v1::LocalFile>& files) {
  Inputs inputs;
  for (const v1::LocalFile& file : files) inputs.Add(file.path(), file.member(), file.location());
  return inputs;
}

// Decodes the images of each folder that is not yet `done`. The ranks that train do not, and name
// an image that fails when they reach it.
absl::Status VerifyImages(const Task& task, std::set<std::string>& done) {
  for (const Images* images :
       {task.samples.images(), task.validation ? task.validation->images() : nullptr}) {
    if (images != nullptr && done.insert(images->path()).second) RETURN_IF_ERROR(images->Verify());
  }
  return absl::OkStatus();
}

v1::CheckResult Check(const v1::CheckTask& request) {
  const Inputs inputs = InputsOf(request.files());
  std::set<std::string> verified;
  v1::CheckResult result;
  v1::Plan& plan = *result.mutable_plan();
  for (const v1::JobSpec& run : request.runs()) {
    const std::optional<v1::Failure> failure = Catching(0, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(
          const Task task,
          PrepareTask(run, inputs, {request.estimate() ? TextWork::kCount : TextWork::kCheck}));
      RETURN_IF_ERROR(VerifyImages(task, verified));
      if (run.has_recorded()) return ReadRecording(task, inputs).status();
      std::vector<std::string> warnings = task.model.warnings;
      if (run.cut().data() != request.runs(0).cut().data() && !CutDependence(task).empty())
        warnings.push_back(CutDependenceWarning(run.name(), CutDependence(task)));
      for (const std::string& warning : warnings) {
        const std::string text = ValidUtf8(warning);
        if (std::ranges::count(plan.warnings(), text) == 0) plan.add_warnings(text);
      }
      if (request.estimate()) *plan.add_runs() = Estimate(task);
      return absl::OkStatus();
    });
    if (!failure) continue;
    const bool is_plain = &run == &request.runs(0);
    result.set_error((is_plain ? "" : "run " + run.name() + ": ") + failure->text());
    break;
  }
  return result;
}

absl::Status RunRank(const v1::RankTask& request, WorkerLink& worker, Activity& activity,
                     BackgroundWriter& writer, std::optional<Process>& process) {
  const v1::JobSpec& spec = request.spec();
  const at::Device device = OpenDevice(spec.device(), request.slot(), spec.threads());
  // Operators that are given no dtype follow the job's precision too.
  if (spec.precision() == v1::JobSpec::FP64)
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  std::cerr << absl::StrCat("process ", getpid(), " started on ", device.str(), "\n");
  if (!device.is_cpu()) {
    const auto timeline = std::make_shared<DeviceTimeline>(device);
    activity.FollowDevice(std::bind_front(&DeviceTimeline::Correct, timeline));
    UseTimeline(timeline.get());
  }
  // The worker's deadline comes first, as it can name the rank that stalled.
  Watch watch = {&activity};
  watch.timeout += absl::ToChronoMilliseconds(StepTimeout(spec));
  const Connector connect =
      request.rendezvous_file().empty()
          ? ConnectThroughKeys(worker.Keys(), device, request.address(), watch)
          : ConnectThroughFile(request.rendezvous_file(), RankCount(spec.mesh()), device,
                               request.address(), watch);
  std::vector<Mesh::Axis> axes;
  for (const auto& [name, size] : AxesOf(spec.mesh())) axes.push_back({name, size});
  std::vector<int> hosts;
  for (int host = 0; host < request.ranks_by_worker_size(); ++host)
    hosts.insert(hosts.end(), request.ranks_by_worker(host), host);
  const Mesh mesh(process.emplace(request.rank(), device, connect, hosts), axes);
  mesh.world();
  ASSIGN_OR_RETURN(const Task task, PrepareTask(spec, InputsOf(request.files()),
                                                {TextWork::kStore, request.scratch_folder()}));
  if (spec.has_recorded()) {
    ASSIGN_OR_RETURN(const auto reports, ReadRecording(task, InputsOf(request.files())));
    for (const v1::Report& report : reports) RETURN_IF_ERROR(worker.Report(report).status());
    return absl::OkStatus();
  }
  const auto open_shard = [&](int index) -> absl::StatusOr<InputFile> {
    ASSIGN_OR_RETURN(const std::string path,
                     worker.FetchShard(request.restore().shards(index).digest()));
    ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
    return InputFile{path, std::make_shared<const File>(std::move(file))};
  };
  return Train(task, mesh,
               {.observes = request.observe(),
                .sketches = request.sketch(),
                .probe = request.has_probe() ? &request.probe() : nullptr,
                .folder = request.checkpoint_folder(),
                .writes_durably = request.shares_storage(),
                .restore = request.has_restore() ? &request.restore() : nullptr,
                .open_shard = open_shard,
                .report = std::bind_front(&WorkerLink::Report, &worker),
                .activity = activity,
                .writer = writer});
}

// Ends the process without closing its groups, which would wait for ranks that may be gone.
[[noreturn]] void Exit(WorkerLink& worker, const std::optional<v1::Failure>& failure) {
  if (failure) {
    std::cerr << failure->text() + "\n";
    v1::Report report;
    *report.add_failures() = *failure;
    worker.Report(report).IgnoreError();
  }
  std::_Exit(failure ? 1 : 0);
}

// NCCL's watchdog may be the first to meet an error of the GPU, and nothing catches what it throws.
void ReportUncaughtGpuErrors(WorkerLink& worker) {
  static WorkerLink& link = worker;
  static const std::terminate_handler kUsual = std::set_terminate([] {
    try {
      if (std::current_exception()) throw;
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      if (const size_t start = text.find("CUDA error"); start != std::string_view::npos)
        Exit(link, Diagnose(text.substr(start)));
    }
    kUsual();
  });
}

[[noreturn]] void TrainAndExit(const v1::RankTask& request) {
  WorkerLink worker(request.attempt_id(), request.rank());
  ReportUncaughtGpuErrors(worker);
  Activity activity;
  std::thread(&WorkerLink::Pulse, &worker, std::cref(activity)).detach();
  BackgroundWriter writer;
  std::optional<Process> process;
  Exit(worker, Catching(request.rank(),
                        [&] { return RunRank(request, worker, activity, writer, process); }));
}

int Main(std::string_view mode) {
  absl::InitializeLog();
  v1::CheckTask check;
  v1::RankTask train;
  if (mode == "devices") return DescribeDevices().SerializeToFileDescriptor(STDOUT_FILENO) ? 0 : 1;
  if (mode == "check" && check.ParseFromFileDescriptor(STDIN_FILENO)) {
    return Check(check).SerializeToFileDescriptor(STDOUT_FILENO) ? 0 : 1;
  }
  if (mode == "train" && train.ParseFromFileDescriptor(STDIN_FILENO)) TrainAndExit(train);
  if (mode == "--version") return std::cout << kVersion << '\n' ? 0 : 1;
  const bool was_asked = mode == "--help" || mode == "-h";
  (was_asked ? std::cout : std::cerr)
      << "lockstep-rank is started by lockstep and lockstep-worker; see `lockstep --help`\n";
  return was_asked ? 0 : 2;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc == 2 ? argv[1] : ""); }
