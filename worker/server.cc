#include "worker/server.h"

#include <unistd.h>

#include <array>
#include <climits>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "common/daemon.h"
#include "common/digest.h"
#include "common/lease.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/subprocess.h"
#include "worker/registration.h"

namespace lockstep {
namespace {

// The same after a restart, and different for two workers of one host.
std::string DefaultName(const Path& state) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), HOST_NAME_MAX);
  Digester digester;
  digester.Add(state.string());
  return absl::StrCat(host.data(), "-", digester.Finish().substr(0, 4));
}

absl::Status DescribeDevices(const WorkerOptions& options, const std::string& rank_program,
                             v1::Worker& worker) {
  ASSIGN_OR_RETURN(const std::string answer, RunProgram({rank_program, "devices"}, ""));
  v1::HostDevices devices;
  if (!devices.ParseFromString(answer)) {
    return absl::InternalError(absl::StrCat(rank_program, " gave no list of devices"));
  }
  const int gpus = devices.gpu_numerics_size();
  if (options.device == "cpu" || (options.device.empty() && gpus == 0)) {
    LOG_IF(INFO, options.device.empty()) << "using the CPU: " << devices.why_no_gpu();
    worker.set_device(v1::CPU);
    worker.set_slots(options.slots.value_or(1));
    worker.set_numerics(devices.cpu_numerics());
    return absl::OkStatus();
  }
  if (gpus == 0) return BadInput("the device is cuda, but ", devices.why_no_gpu());
  worker.set_device(v1::CUDA);
  worker.set_slots(options.slots.value_or(gpus));
  worker.set_numerics(devices.gpu_numerics(0));
  if (worker.slots() > gpus) {
    return BadInput(worker.slots(), " slots need a GPU each, and this host shows ", gpus,
                    "; use fewer, or the cpu device");
  }
  for (int slot = 1; slot < worker.slots(); ++slot) {
    if (devices.gpu_numerics(slot) != worker.numerics()) {
      return BadInput("GPUs 0 and ", slot, " are different models; start a worker for each model, ",
                      "with CUDA_VISIBLE_DEVICES");
    }
  }
  return absl::OkStatus();
}

// Returns why the lease ended, or OK if the worker was told to stop.
absl::Status HoldLease(const Site& site, const v1::Worker& worker) {
  Registration registration(site, worker);
  for (bool is_leaving = false;;) {
    const int signal = WaitForStopSignal(absl::Milliseconds(50));
    if (signal == SIGINT || (signal != 0 && is_leaving)) return absl::OkStatus();
    LOG_IF(INFO, signal != 0) << "draining; a second signal stops at once";
    is_leaving = is_leaving || signal != 0;
    absl::Status lease = registration.Maintain(is_leaving);
    if (is_leaving && (!lease.ok() || registration.MayLeave())) return absl::OkStatus();
    if (!lease.ok()) return lease;
  }
}

}  // namespace

absl::Status ServeWorker(const WorkerOptions& options) {
  if (!absl::StrContains(options.coordinator, ':')) {
    return BadInput("--coordinator is ", options.coordinator, "; give HOST:PORT");
  }
  const Path state = std::filesystem::absolute(options.state_dir);
  ASSIGN_OR_RETURN(const File claim, ClaimStateFolder(state));
  const Path cache = options.cache_dir.empty() ? state / "cache" : Path(options.cache_dir);
  RETURN_IF_ERROR(MakeFolder(cache));
  AtomicFile::RemoveLeftovers(state / "cache");
  Remove(state / "attempts");

  ASSIGN_OR_RETURN(const std::string rank_program, SiblingProgram("lockstep-rank"));
  v1::Worker worker;
  worker.set_name(options.name.empty() ? DefaultName(state) : options.name);
  worker.set_address(options.address);
  RETURN_IF_ERROR(DescribeDevices(options, rank_program, worker));
  const Site site = {worker.name(),
                     rank_program,
                     state / "attempts",
                     DigestStore(cache),
                     Dial(options.coordinator),
                     Dial(options.coordinator)};

  // A name that is taken at the start is another worker's, unless its lease soon runs out. Once
  // this worker has had it, it can only be held by a lease of its own.
  absl::Time name_deadline = SteadyNow() + 1.5 * kDefaultLease;
  while (true) {
    LOG(INFO) << "connecting to " << options.coordinator << " with " << worker.slots() << " "
              << v1::Device_Name(worker.device()) << " slots";
    absl::Status end = HoldLease(site, worker);
    if (end.ok() || absl::IsInvalidArgument(end) || absl::IsFailedPrecondition(end)) return end;
    if (!absl::IsAlreadyExists(end)) name_deadline = absl::InfiniteFuture();
    if (SteadyNow() > name_deadline) return end;
    LOG(WARNING) << "no lease: " << end.message();
    if (absl::IsAlreadyExists(end) && WaitForStopSignal(absl::Milliseconds(500)) != 0)
      return absl::OkStatus();
  }
}

}  // namespace lockstep
