#include "tests/dry_gpu/reports.h"

#include <fcntl.h>
#include <unistd.h>

#include <ctime>
#include <format>
#include <utility>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/memory.h"
#include "tests/dry_gpu/races.h"

namespace lockstep::dry_gpu {
namespace {

// The time that this thread has spent on a core.
double BusySeconds() {
  timespec now = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

void WriteCounts(int step, double seconds) {
  const Counts counts = std::exchange(gpu().counts, {});
  std::string operators;
  for (const auto& [name, launches] : counts.launches_by_operator)
    operators += std::format("{}\"{}\": {}", operators.empty() ? "" : ", ", name, launches);
  Append(
      std::format("{}.steps", getpid()),
      std::format(
          R"({{"step": {}, "host": "{}", "launches": {}, "waits": {}, "graph_launches": {}, "new_connections": {}, )"
          R"("bytes_between_hosts": {}, "host_seconds": {}, "reserved_bytes": {}, "operators": {{{}}}}})",
          step, settings().host, counts.launches, counts.waits, counts.graph_launches,
          counts.new_connections, counts.bytes_between_hosts, seconds, gpu().peak_reserved_bytes,
          operators));
}

void Stall(int64_t until) {
  QueueGroup(StreamOf(nullptr), {{.kind = Call::kStall, .bytes = until}});
}

void Strike(int step) {
  const Settings& wanted = settings();
  if (!wanted.fault_host.empty() && wanted.fault_host != wanted.host) return;
  if (wanted.fault == "slow") return Stall(Now() + 1'000'000'000);
  if (step != wanted.fault_step ||
      open((wanted.folder + "/struck").c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600) < 0)
    return;
  if (wanted.fault.ends_with("ecc")) gpu().broken = cudaErrorECCUncorrectable;
  if (wanted.fault == "assert") gpu().broken = cudaErrorAssert;
  if (wanted.fault == "hang") Stall(INT64_MAX);
}

}  // namespace

bool DryGpuWatches() { return settings().watch != 0; }

void DryGpuBeginStep(int step) {
  static int last_step = 0;
  static double last_start = 0;
  Lock lock;
  WriteCounts(std::exchange(last_step, step), BusySeconds() - last_start);
  last_start = BusySeconds();
  Strike(step);
  // With "idle_ecc" this thread pauses, so that the other threads meet the error first.
  const int64_t until = Now() + 1'000'000'000;
  if (gpu().broken != cudaSuccess && settings().fault == "idle_ecc")
    lock.Await([&] { return Now() > until; });
}

const char* DryGpuSetOperator(const char* name) { return std::exchange(CurrentOperator(), name); }

void* DryGpuSwapLaunch(void* stream) {
  return std::exchange(this_thread().launched, static_cast<CUstream_st*>(stream));
}

void DryGpuTouch(void* stream, const void* begin, size_t bytes, bool writes) {
  const Lock lock;
  CheckOnDevice(begin, bytes, "a kernel");
  Touch(*static_cast<CUstream_st*>(stream), {begin, bytes, writes});
}

void DryGpuSetNextRead(const void* value, size_t bytes) { SetNextRead(value, bytes); }

}  // namespace lockstep::dry_gpu
