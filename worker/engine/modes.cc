#include "worker/engine/modes.h"

#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <ranges>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "common/errors.h"
#include "common/spec/arithmetic.h"
#include "common/spec/failure.h"
#include "common/spec/job_plan.h"
#include "common/spec/local_file.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/engine/checkpoint/shard_reader.h"
#include "worker/engine/comm/device_timeline.h"
#include "worker/engine/device/device.h"
#include "worker/engine/failures.h"
#include "worker/engine/job/load_model.h"
#include "worker/engine/job/trace_reader.h"
#include "worker/engine/job/trace_steps.h"
#include "worker/engine/job/trainer.h"
#include "worker/engine/job/trial.h"
#include "worker/engine/job/warnings.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/plan/estimate.h"
#include "worker/engine/portable/scope.h"
#include "worker/engine/worker_link.h"

namespace lockstep {
namespace {

// Ends the process with a failure.
using Abort = std::function<void(const v1::Failure&)>;

// A damaged file ends the process at once, as code that reads may take an error for a user's
// mistake, or pass over it.
Inputs InputsOf(const google::protobuf::RepeatedPtrField<v1::LocalFile>& files,
                const Abort& abort) {
  Inputs inputs;
  for (const v1::LocalFile& file : files) {
    const DamageHandler on_damage = [file, abort](const absl::Status& damage) {
      v1::Failure failure = MakeFailure(v1::Failure::DAMAGED_COPY, damage.message());
      failure.set_location(file.location());
      abort(failure);
    };
    inputs.AddOpener(file.path(), file.member(), std::bind_front(OpenLocalFile, file, on_damage));
  }
  return inputs;
}

FirstStep FirstStepOf(const Task& task) {
  constexpr int64_t kMaxRows = 1 << 16;
  const v1::JobSpec& spec = task.spec;
  // An exported model may mask a NaN, and fp16's scaler skips a step that has one.
  FirstStep step = {.needs_finite_values =
                        !task.model.is_imported() && spec.precision() != v1::JobSpec::FP16};
  const bool shuffles = spec.data().shuffle();
  const int64_t samples = task.samples.size();
  const int64_t rows = std::min({int64_t{spec.batch_size()}, samples, kMaxRows});
  // A job with no seed gets one after this check.
  if (shuffles && !spec.has_seed() && rows < samples) return step;
  step.rows = task.samples.Pick(std::max<int64_t>(spec.data().offset(), 0), rows,
                                shuffles ? std::optional<uint64_t>(spec.seed()) : std::nullopt);
  return step;
}

// Checks the values of the training and the validation data, and decodes the images of each folder
// that is not yet in `decoded`. The ranks that train skip this, and name a wrong value or a damaged
// image when they reach it.
absl::Status VerifyData(const Task& task, std::set<std::string>& decoded,
                        std::vector<std::string>& warnings) {
  Errors errors;
  const auto verify = [&](const Samples& samples, const FirstStep& step) {
    const Images* images = samples.images();
    if (images != nullptr && !decoded.insert(images->path()).second) return;
    errors.Check(images != nullptr ? images->Verify(warnings) : samples.Verify(step, warnings));
  };
  verify(task.samples, FirstStepOf(task));
  if (task.validation) verify(*task.validation, {});
  return errors.status(kMaxRefusalBytes);
}

// Whether the run rounds differently from one that it is compared with. `usual` is the default
// arithmetic, if that is known.
bool MayNeedTwin(const v1::CheckTask& request, const v1::JobSpec& run,
                 v1::JobSpec::Arithmetic usual) {
  const auto resolved = [&](v1::JobSpec spec) {
    if (!spec.arithmetic()) spec.set_arithmetic(usual);
    return spec;
  };
  const v1::JobSpec& reference = request.runs(0);
  return run.sweep().empty() &&
         std::ranges::any_of(request.runs() | std::views::drop(1), [&](const v1::JobSpec& other) {
           return (&run == &reference || &run == &other) &&
                  !RoundingDifferences(resolved(reference), resolved(other)).empty();
         });
}

// Adds the ranks of the task's twin to `plan`, unless the model does not work in fp64. A twin's
// failure is no fault of the job.
void EstimateTwin(const Task& task, const Inputs& inputs, v1::RunPlan& plan) {
  const absl::Cleanup restore = [usual = c10::get_default_dtype()] {
    c10::set_default_dtype(usual);
  };
  c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  v1::JobSpec spec = InProbe(task.spec);
  spec.set_precision(v1::JobSpec::FP64);
  Catching(0, [&] {
    ASSIGN_OR_RETURN(const Task twin, PrepareTask(spec, inputs, {TextWork::kCheck}));
    *plan.mutable_twin_ranks() = Estimate(twin).ranks();
    return absl::OkStatus();
  });
}

// Checks one run of the request, and adds its warnings and its estimate to `plan`.
absl::Status CheckOneRun(const v1::CheckTask& request, const v1::JobSpec& run, const Inputs& inputs,
                         std::set<std::string>& decoded, v1::Plan& plan) {
  ASSIGN_OR_RETURN(
      const Task task,
      PrepareTask(run, inputs, {request.estimate() ? TextWork::kCount : TextWork::kCheck}));
  std::vector<std::string> warnings = task.model.warnings;
  RETURN_IF_ERROR(VerifyData(task, decoded, warnings));
  plan.add_checkpoint_bytes(task.CheckpointBytes());
  plan.add_arithmetic(task.spec.arithmetic());
  if (run.has_recorded()) return ReadTrace(task, inputs).status();
  RETURN_IF_ERROR(TryFirstStep(task));
  if (run.sweep().empty() && run.cut().data() != request.runs(0).cut().data() &&
      !CutDependence(task).empty())
    warnings.push_back(CutDependenceWarning(run.name(), CutDependence(task)));
  for (const std::string& warning : warnings) {
    const std::string text = ValidUtf8(warning);
    if (std::ranges::count(plan.warnings(), text) == 0) plan.add_warnings(text);
  }
  if (!request.estimate()) return absl::OkStatus();
  v1::RunPlan& estimate = *plan.add_runs() = Estimate(task);
  if (MayNeedTwin(request, run,
                  run.arithmetic() ? v1::JobSpec::ARITHMETIC_UNSPECIFIED : task.spec.arithmetic()))
    EstimateTwin(task, inputs, estimate);
  return absl::OkStatus();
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

absl::Status RunRank(const v1::RankTask& request, WorkerLink& worker, Activity& activity,
                     BackgroundWriter& writer, std::optional<Process>& process) {
  const v1::JobSpec& spec = request.spec();
  const at::Device device = OpenDevice(spec.device(), request.slot(), std::max(spec.threads(), 1));
  // Operators that are given no dtype follow the job's precision too.
  if (spec.precision() == v1::JobSpec::FP64)
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  std::cerr << absl::StrCat("process ", getpid(), " started on ", device.str(), "\n");
  if (!device.is_cpu()) {
    const auto timeline = std::make_shared<DeviceTimeline>(device);
    activity.FollowDevice(std::bind_front(&DeviceTimeline::Correct, timeline));
    UseTimeline(timeline.get());
  }
  // The workers keep the deadlines, as they know the size of the work and can name the rank that
  // stalled. NCCL's limit is this long only because it must have one.
  const WaitOptions watch = {&activity, std::chrono::days(20)};
  const Connector connect =
      request.rendezvous_file().empty()
          ? ConnectThroughKeys(worker.Keys(), device, request.address(), watch)
          : ConnectThroughFile(request.rendezvous_file(), RankCount(spec.mesh()), device,
                               request.address(), watch);
  const v1::MeshShape& shape = spec.mesh();
  const std::vector<Mesh::Axis> axes =
      TrainingAxes({shape.pipeline(), shape.replicate(), shape.shard() * ExpertRanks(shape),
                    shape.tensor(), SampleRanks(shape)});
  std::vector<int> hosts;
  for (int host = 0; host < request.ranks_by_worker_size(); ++host)
    hosts.insert(hosts.end(), request.ranks_by_worker(host), host);
  const Mesh mesh(process.emplace(request.rank(), device, connect, hosts), axes);
  mesh.world();
  const Inputs inputs =
      InputsOf(request.files(), [&](const v1::Failure& failure) { Exit(worker, failure); });
  v1::JobSpec run = request.has_restore() ? RunToRestore(spec, request.restore()) : spec;
  // A probe trains as any run does, and takes only its weights from a trace.
  if (request.has_probe()) run.clear_recorded();
  ASSIGN_OR_RETURN(const Task task, PrepareTask(run, inputs, {TextWork::kRead}));
  worker.set_checkpoint_bytes(task.CheckpointBytes());
  if (run.has_recorded()) {
    ASSIGN_OR_RETURN(const auto reports, ReadTrace(task, inputs));
    for (const v1::Report& report : reports) RETURN_IF_ERROR(worker.Report(report).status());
    return absl::OkStatus();
  }
  if (!task.spec.has_threads()) at::set_num_threads(std::max(request.cores(), 1));
  const PortableScope arithmetic(IsPortable(task.spec));
  if (device.is_cpu()) {
    std::cerr << absl::StrCat(IsPortable(task.spec) ? "portable" : "vendor", " arithmetic on ",
                              Counted(at::get_num_threads(), "thread"), "\n");
  }
  const auto open_shard = [&](int index) {
    const auto on_damage = [&](const absl::Status& damage) {
      v1::Failure failure = MakeFailure(v1::Failure::DAMAGED_COPY, damage.message());
      failure.set_location(kRestorePointLocation);
      Exit(worker, failure);
    };
    return OpenShard(request.restore().shards(index),
                     std::bind_front(&WorkerLink::FetchShard, &worker, index), on_damage);
  };
  const auto weights_before = [&](int step) {
    return WeightsBefore(step, task.model, inputs, spec.recorded());
  };
  return Train(task, mesh,
               {.observes = request.observe(),
                .sketches = request.sketch(),
                .probe = request.has_probe() ? &request.probe() : nullptr,
                .folder = request.checkpoint_folder(),
                .writes_durably = request.shares_storage(),
                .restore = request.has_restore() ? &request.restore() : nullptr,
                .open_shard = open_shard,
                .weights_before = weights_before,
                .report = std::bind_front(&WorkerLink::Report, &worker),
                .activity = activity,
                .writer = writer});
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

}  // namespace

void AnswerAndExit(const google::protobuf::Message& answer) {
  // Several threads may find damage at once, and only the first answers.
  static std::mutex answering;
  answering.lock();
  std::_Exit(answer.SerializeToFileDescriptor(STDOUT_FILENO) ? 0 : 1);
}

v1::TokeniseResult Tokenise(const v1::TokeniseTask& request) {
  v1::TokeniseResult result;
  const Inputs inputs = InputsOf(request.files(), [&](const v1::Failure& damage) {
    *result.mutable_failure() = damage;
    AnswerAndExit(result);
  });
  const std::optional<v1::Failure> failure = Catching(0, [&] {
    ASSIGN_OR_RETURN(*result.mutable_digest(), TokeniseText(request.run(), request.is_validation(),
                                                            inputs, request.output()));
    return absl::OkStatus();
  });
  if (failure) *result.mutable_failure() = *failure;
  return result;
}

v1::CheckResult CheckRuns(const v1::CheckTask& request) {
  const Inputs inputs = InputsOf(request.files(), [](const v1::Failure& damage) {
    v1::CheckResult result;
    *result.mutable_damage() = damage;
    AnswerAndExit(result);
  });
  std::set<std::string> decoded;
  // Runs share most of their spec, so a fault is listed only for the first run that has it.
  std::set<std::string> faults;
  std::vector<std::string> errors;
  v1::CheckResult result;
  for (const v1::JobSpec& run : request.runs()) {
    // A refusal does not pass through a Failure, whose shorter text would cut its lists.
    std::string fault;
    const std::optional<v1::Failure> failure = Catching(0, [&] {
      fault = CheckOneRun(request, run, inputs, decoded, *result.mutable_plan()).message();
      return absl::OkStatus();
    });
    if (failure) fault = failure->text();
    if (fault.empty() || !faults.insert(fault).second) continue;
    errors.push_back((&run == &request.runs(0) ? "" : "run " + run.name() + ": ") + fault);
  }
  // A single fault may quote a name of any length from the user's files.
  const std::string error = BoundedList(errors, "\n", kMaxRefusalBytes);
  result.set_error(ValidUtf8(Shortened(error, kMaxRefusalBytes + 500)));
  return result;
}

void TrainAndExit(const v1::RankTask& request) {
  WorkerLink worker(request.attempt_id(), request.rank());
  ReportUncaughtGpuErrors(worker);
  Activity activity;
  std::thread(&WorkerLink::SendHeartbeats, &worker, std::cref(activity)).detach();
  BackgroundWriter writer;
  std::optional<Process> process;
  Exit(worker, Catching(request.rank(),
                        [&] { return RunRank(request, worker, activity, writer, process); }));
}

}  // namespace lockstep
