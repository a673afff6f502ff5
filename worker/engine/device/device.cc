#include "worker/engine/device/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "worker/engine/device/allocator.h"
#include "worker/engine/device/gpus.h"

namespace lockstep {
namespace {

// The value of the first "key: value" line with this key in a file of /proc; empty if none.
std::string ProcField(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
  }
  return "";
}

int64_t StatusBytes(std::string_view key) {
  return 1024 * std::strtoll(ProcField("/proc/self/status", key).c_str(), nullptr, 10);
}

// LibTorch counts the physical cores that the process may run on, unless OMP_NUM_THREADS says
// otherwise. A container's quota of processor time may allow fewer.
int UsableCores() {
  double quota = 0;
  double period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  const int cores = at::get_num_threads();
  return period > 0 ? std::clamp(static_cast<int>(quota / period), 1, cores) : cores;
}

std::string CpuNumerics() {
  // MKL chooses its kernels by the processor's vendor as well as by its instruction set.
  std::string text =
      absl::StrCat(ProcField("/proc/cpuinfo", "vendor_id"), " ", at::get_cpu_capability());
  // MKL and oneDNN may use instructions that LibTorch's own kernels do not.
  const std::set<std::string> flags = absl::StrSplit(ProcField("/proc/cpuinfo", "flags"), ' ');
  for (const char* flag : {"avx512f", "amx_tile"}) {
    if (flags.contains(flag)) absl::StrAppend(&text, " ", flag);
  }
  // These variables change which kernels MKL and oneDNN choose.
  for (const char* name : {"MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA",
                           "ONEDNN_DEFAULT_FPMATH_MODE"}) {
    if (const char* value = std::getenv(name)) absl::StrAppend(&text, ", ", name, "=", value);
  }
  return text;
}

}  // namespace

absl::Status CheckThreadsVariable() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  if (text == nullptr) return absl::OkStatus();
  // OpenMP takes a count for each level of nesting.
  for (const std::string_view part : absl::StrSplit(text, ',')) {
    if (int count = 0; !absl::SimpleAtoi(part, &count)) {
      return BadInput("OMP_NUM_THREADS is \"", text,
                      "\"; set it to a whole number of threads, or unset it");
    }
  }
  return absl::OkStatus();
}

v1::HostDevices DescribeDevices() {
  const std::string software =
      absl::StrCat("numerics ", kNumericsVersion, ", LibTorch " TORCH_VERSION ", ");
  v1::HostDevices devices;
  devices.set_cpu_numerics(software + CpuNumerics());
  devices.set_portable_numerics(absl::StrCat("numerics ", kNumericsVersion, ", portable"));
  devices.set_cores(UsableCores());
  devices.set_gpu_software(HostGpus()->DescribeSoftware());
  const absl::StatusOr<std::vector<std::string>> gpus = HostGpus()->Describe();
  if (!gpus.ok()) {
    devices.set_why_no_gpu(gpus.status().message());
    return devices;
  }
  // The host makes some of a GPU's inputs, such as rotary frequencies and augmented images.
  for (const std::string& gpu : *gpus)
    devices.add_gpu_numerics(absl::StrCat(software, gpu, ", on ", CpuNumerics()));
  return devices;
}

c10::Device OpenDevice(v1::Device kind, int slot, int threads) {
  InstallCpuAllocator();
  at::set_num_threads(threads);
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
  context.setDeterministicMkldnn(true);
  if (kind != v1::CUDA) return c10::kCPU;
  HostGpus()->Select(slot);
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(slot)};
}

void CheckNoFallback(c10::Device device) {
  TORCH_CHECK_WITH(OutOfMemoryError,
                   device.is_cpu() || HostGpus()->Memory(device.index()).failures == 0,
                   "CUDA out of memory for the workspace of a convolution, and an algorithm that "
                   "needs less would change the results");
}

MemoryUse PeakMemory(c10::Device device) {
  if (device.is_cpu()) return {StatusBytes("VmHWM"), PeakCpuTensorBytes()};
  const GpuBytes bytes = HostGpus()->Memory(device.index());
  return {bytes.peak_reserved, bytes.peak_allocated};
}

MemoryUse CurrentMemory(c10::Device device) {
  if (device.is_cpu()) return {StatusBytes("VmRSS"), CpuTensorBytes()};
  const GpuBytes bytes = HostGpus()->Memory(device.index());
  return {bytes.reserved, bytes.allocated};
}

}  // namespace lockstep
