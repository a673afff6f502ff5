#include "client/doctor.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/job/yaml_proto.h"
#include "client/service.h"
#include "common/io/json.h"
#include "common/proto_time.h"
#include "common/spec/job_state.h"
#include "common/spec/rank_program.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "display/units.h"

namespace lockstep {
namespace {

enum class Grade : uint8_t { kOk, kWarn, kFail };

// A job that all-gathers and sums across all of its ranks. At the lowest priority, it takes no slot
// from another job.
constexpr char kTestJob[] = R"(
name: doctor
model: {layers: [{linear: {in_features: 64, out_features: 64}}]}
loss: mse
data: {synthetic: {samples: 4096, shape: [64]}}
steps: 2
optimizer: {sgd: {lr: 0.1}}
max_attempts: 1
priority: -1000
)";

class Doctor {
 public:
  explicit Doctor(const Arguments& arguments) : arguments_(arguments) {}

  ExitCode Examine() {
    const bool is_local = arguments_.access.coordinator.empty();
    const int gpus = is_local || RankProgram().ok() ? CheckHost() : 0;
    const absl::Status status = gpus < 0 && is_local ? absl::OkStatus() : CheckCluster(gpus);
    if (!status.ok()) Say(Grade::kFail, "coordinator", status.message());
    if (arguments_.json)
      std::cout << Json{{"checks", findings_}}.dump(1, ' ', false, Json::error_handler_t::replace)
                << '\n';
    return has_failed_ ? ExitCode::kFailed : ExitCode::kDone;
  }

 private:
  void Say(Grade grade, std::string_view subject, std::string_view text) {
    const char* word = grade == Grade::kOk ? "ok" : grade == Grade::kWarn ? "warn" : "FAIL";
    has_failed_ = has_failed_ || grade == Grade::kFail;
    findings_.push_back(
        {{"result", absl::AsciiStrToLower(word)}, {"subject", subject}, {"text", text}});
    if (!arguments_.json)
      std::cout << absl::StrFormat("%-5s %-12s %s\n", word, subject, text) << std::flush;
  }

  void CheckDisk(const std::string& whose, int64_t bytes) {
    const Grade grade = bytes < (int64_t{256} << 20)  ? Grade::kFail
                        : bytes < (int64_t{10} << 30) ? Grade::kWarn
                                                      : Grade::kOk;
    Say(grade, "disk",
        absl::StrCat(whose, " has ", BytesText(bytes), " free",
                     grade == Grade::kOk ? "" : ", which checkpoints will soon fill"));
  }

  // Returns the number of GPUs, or -1 if the engine does not run.
  int CheckHost() {
    const absl::StatusOr<v1::HostDevices> devices = AskForDevices();
    if (!devices.ok()) {
      Say(Grade::kFail, "engine",
          absl::StrCat(
              devices.status().message(),
              RankProgram().ok() ? "" : ", or set LOCKSTEP_COORDINATOR to check a cluster"));
      return -1;
    }
    Say(Grade::kOk, "engine", absl::StrCat("Lockstep ", kVersion, ", ", devices->cpu_numerics()));
    const int gpus = devices->gpu_numerics_size();
    const bool has_driver = Exists("/proc/driver/nvidia/version");
    if (devices->gpu_software().empty()) {
      Say(has_driver ? Grade::kWarn : Grade::kOk, "driver",
          has_driver
              ? "this host has NVIDIA's driver, but this build has no CUDA; install the CUDA build"
              : "none is needed, as this build has no CUDA and no NCCL");
    } else if (gpus == 0) {
      Say(has_driver ? Grade::kFail : Grade::kWarn, "driver",
          absl::StrCat(devices->why_no_gpu(), " (", devices->gpu_software(), ")"));
    } else {
      Say(Grade::kOk, "driver", absl::StrCat(Counted(gpus, "GPU"), "; ", devices->gpu_software()));
      const int64_t shared = FreeBytes("/dev/shm");
      Say(shared < (1 << 30) ? Grade::kWarn : Grade::kOk, "nccl",
          absl::StrCat("/dev/shm has ", BytesText(shared), " free; NCCL should have 1 GiB"));
    }
    return gpus;
  }

  absl::Status CheckCluster(int gpus) {
    ASSIGN_OR_RETURN(const Service service, Connect(arguments_));
    ASSIGN_OR_RETURN(const v1::ClusterFacts facts, service->Cluster());
    if (service.local) {
      RETURN_IF_ERROR(service.local->StartWorker(gpus > 0 ? gpus : 2, v1::DEVICE_UNSPECIFIED, {}));
    } else {
      CheckCoordinator(facts);
    }
    CheckDisk(service.local ? "the state folder" : "the coordinator", facts.free_disk_bytes());
    ASSIGN_OR_RETURN(const std::string own, service.OwnWorker());
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, service->Workers());
    if (list.workers().empty()) Say(Grade::kFail, "workers", "none is connected");
    std::map<std::string, std::vector<v1::Worker>> by_numerics;
    for (const v1::Worker& worker : list.workers()) {
      if (!service.local) CheckWorker(worker, facts);
      if (!service.local || worker.name() == own) by_numerics[worker.numerics()].push_back(worker);
    }
    if (by_numerics.size() > 1) {
      Say(Grade::kWarn, "workers",
          absl::StrCat("they have ", by_numerics.size(),
                       " different numerics, and a job with vendor arithmetic cannot span two"));
    }
    if (facts.caller().role() == v1::Token::VIEWER) {
      Say(Grade::kWarn, "reach", "not checked, as a viewer cannot submit the test job");
      return absl::OkStatus();
    }
    for (auto& [numerics, workers] : by_numerics)
      RETURN_IF_ERROR(CheckReach(*service.connection, workers));
    return absl::OkStatus();
  }

  void CheckCoordinator(const v1::ClusterFacts& facts) {
    const v1::Token& caller = facts.caller();
    Say(facts.version() == kVersion ? Grade::kOk : Grade::kWarn, "coordinator",
        absl::StrCat(
            "release ", facts.version(),
            facts.version() == kVersion ? "" : absl::StrCat(", and this client is ", kVersion),
            !facts.has_caller()
                ? "; it asks for no token"
                : absl::StrCat("; you are ", caller.name(), ", ",
                               absl::AsciiStrToLower(v1::Token::Role_Name(caller.role())),
                               caller.team().empty() ? "" : " of " + caller.team())));
    if (!facts.has_certificate_expire_time()) return;
    const absl::Duration left = FromProto(facts.certificate_expire_time()) - absl::Now();
    Say(left < absl::Hours(14 * 24) ? Grade::kWarn : Grade::kOk, "certificate",
        "it expires " + TimeText(facts.certificate_expire_time()));
  }

  void CheckWorker(const v1::Worker& worker, const v1::ClusterFacts& facts) {
    std::string text = absl::StrCat(
        worker.name(), " has ", Counted(worker.slots(), v1::Device_Name(worker.device()) + " slot"),
        " at ", worker.address());
    if (!worker.gpu_software().empty()) absl::StrAppend(&text, "; ", worker.gpu_software());
    const size_t sound = text.size();
    if (worker.version() != facts.version()) text += "; its release is not the coordinator's";
    if (!worker.quarantined_slots().empty()) text += "; some slots are in quarantine";
    Say(text.size() == sound ? Grade::kOk : Grade::kWarn, "workers", text);
    if (worker.has_free_disk_bytes()) CheckDisk(worker.name(), worker.free_disk_bytes());
  }

  // Checks that ranks reach one another, by training a tiny model with a rank on each worker. If
  // there is only one worker, the job takes its free slots.
  absl::Status CheckReach(Connection& connection, std::vector<v1::Worker>& workers) {
    const auto free = [](const v1::Worker& worker) {
      if (worker.draining() || worker.cordoned()) return 0;
      return worker.slots() - worker.busy_slots() - worker.quarantined_slots_size();
    };
    std::erase_if(workers, [&](const v1::Worker& worker) {
      if (free(worker) <= 0)
        Say(Grade::kWarn, "reach", worker.name() + " has no free slot, and is left out");
      return free(worker) <= 0;
    });
    if (workers.empty()) return absl::OkStatus();
    v1::CreateJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    RETURN_IF_ERROR(ParseYaml(kTestJob, {}, spec));
    const int ranks =
        workers.size() == 1 ? std::min(free(workers[0]), 16) : static_cast<int>(workers.size());
    spec.mutable_mesh()->set_shard(ranks);
    spec.set_batch_size(ranks);
    spec.set_device(workers[0].device());
    std::vector<std::string> places;
    for (const v1::Worker& worker : workers) {
      workers.size() == 1 ? request.set_worker(worker.name())
                          : request.add_rank_workers(worker.name());
      places.push_back(absl::StrCat(worker.name(), " (", worker.address(), ")"));
    }
    const std::string subject =
        absl::StrCat(ranks, ranks == 1 ? " rank on " : " ranks on ", absl::StrJoin(places, ", "));
    // The job has no files, and its purpose is to try the ranks.
    request.set_is_checked(true);
    ASSIGN_OR_RETURN(v1::Job job, connection.Create(request));
    const std::string id = job.id();
    const absl::Duration limit = arguments_.duration.value_or(absl::Minutes(1));
    const absl::Time end = absl::Now() + limit;
    // If the time runs out, the job's state below tells so.
    connection.Watch(
                  id, [&](const v1::Job& now) { job = now; }, [&] { return absl::Now() > end; })
        .IgnoreError();
    if (job.state() == v1::SUCCEEDED) {
      Say(Grade::kOk, "reach",
          absl::StrCat(subject, " trained over ", spec.device() == v1::CUDA ? "NCCL" : "Gloo"));
    } else if (job.state() == v1::QUEUED) {
      Say(Grade::kFail, "reach", absl::StrCat(subject, " did not start: ", WaitingReason(job)));
    } else {
      Say(Grade::kFail, "reach",
          absl::StrCat(
              subject, " did not train: ",
              job.error().empty() ? "no end within " + absl::FormatDuration(limit) : job.error(),
              "; see that workers reach one another at those addresses on all TCP ports, "
              "or give them --interface"));
    }
    RETURN_IF_ERROR(connection.Cancel(id).status());
    RETURN_IF_ERROR(connection.Watch(id, [](const v1::Job&) {}, [] { return false; }).status());
    return connection.Delete(id);
  }

  const Arguments& arguments_;
  Json findings_ = Json::array();
  bool has_failed_ = false;
};

}  // namespace

absl::StatusOr<ExitCode> DoctorCommand(const Arguments& arguments) {
  return Doctor(arguments).Examine();
}

}  // namespace lockstep
