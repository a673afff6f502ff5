#include "worker/host.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

#include "absl/log/log.h"
#include "common/io/digest.h"
#include "common/net/address.h"
#include "common/spec/names.h"
#include "common/spec/rank_program.h"
#include "common/status.h"
#include "common/version.h"

namespace lockstep {
namespace {

// The name stays the same after a restart, and differs between two workers of one host.
std::string DefaultName(const Path& state) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), HOST_NAME_MAX);
  return absl::StrCat(host.data(), "-", DigestOf(state.string()).substr(0, 4));
}

absl::Status DescribeDevices(const WorkerOptions& options, Host& host) {
  v1::Worker& worker = host.worker;
  ASSIGN_OR_RETURN(const v1::HostDevices devices, AskForDevices());
  const int gpus = devices.gpu_numerics_size();
  if (options.device == "cpu" || (options.device.empty() && gpus == 0)) {
    LOG_IF(INFO, options.device.empty()) << "using the CPU: " << devices.why_no_gpu();
    worker.set_device(v1::CPU);
    worker.set_slots(options.slots.value_or(1));
    worker.set_numerics(devices.cpu_numerics());
    worker.set_portable_numerics(devices.portable_numerics());
    host.slot_cores = std::max(devices.cores() / worker.slots(), 1);
    return absl::OkStatus();
  }
  if (gpus == 0) return BadInput("the device is cuda, but ", devices.why_no_gpu());
  worker.set_device(v1::CUDA);
  worker.set_gpu_software(devices.gpu_software());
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

absl::Status AddDataRoot(const std::string& flag, Host& host) {
  const size_t equals = flag.find('=');
  if (equals == std::string::npos) return BadInput("write it as NAME=DIR");
  const std::string name = flag.substr(0, equals);
  RETURN_IF_ERROR(CheckPlainName("the name", name));
  std::error_code error;
  const Path folder = std::filesystem::canonical(flag.substr(equals + 1), error);
  if (error || !is_directory(folder, error)) return BadInput("there is no such folder");
  if (!host.data_roots.emplace(name, folder).second)
    return BadInput("another data root has that name");
  host.worker.add_data_roots(name);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Host> SurveyHost(const WorkerOptions& options) {
  Host host;
  v1::Worker& worker = host.worker;
  worker.set_name(options.name.empty() ? DefaultName(std::filesystem::absolute(options.state_dir))
                                       : options.name);
  worker.set_version(kVersion);
  worker.set_address(options.address);
  if (!options.interface.empty()) {
    ASSIGN_OR_RETURN(*worker.mutable_address(),
                     Within("--interface", AddressOfInterface(options.interface)));
    // Without the "=", NCCL would take the name as a prefix.
    setenv("NCCL_SOCKET_IFNAME", ("=" + options.interface).c_str(), /*replace=*/0);
  }
  for (const std::string& flag : options.data_roots)
    RETURN_IF_ERROR(Within("--data-root " + flag, AddDataRoot(flag, host)));
  RETURN_IF_ERROR(DescribeDevices(options, host));
  return host;
}

}  // namespace lockstep
