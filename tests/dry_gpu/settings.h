// How a test configures the dry GPU, and how the dry GPU reports a finding: a mistake that it has
// detected in the program under test.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// A function that takes the place of one in CUDA's libraries.
#define STAND_IN extern "C" __attribute__((visibility("default")))

namespace lockstep::dry_gpu {

// Each field is read from an environment variable: DRY_GPU_ followed by its name in capitals.
struct Settings {
  // The folder for the ranks' shared state, the findings and the counts. All ranks of a job must
  // use the same one.
  std::string folder;
  // The number of GPUs, and the memory of each.
  int count = 8;
  int64_t mib = 80 << 10;
  // The workspace of the convolution algorithm that cuDNN prefers. Its second choice needs none.
  int64_t workspace_mib = 1;
  // The seconds after which a wait for a rank that has queued nothing is a finding.
  int patience = 600;
  // The fault to inject. "ecc", "idle_ecc", "assert" and "hang" hit one process, in `fault_step`.
  // "slow" adds a second to each step.
  std::string fault;
  int fault_step = 0;
  // The NCCL_HOSTID of the processes that the fault may hit, or empty for all.
  std::string fault_host;
  // With 0, operators are not watched, which leaves the host's time as it is on a real GPU.
  int watch = 1;
  // This field is read from NCCL_HOSTID.
  std::string host;
};

const Settings& settings();

// Reports a finding: appends a line to the file `findings`, and ends the process.
[[noreturn]] void Find(std::string_view kind, std::string_view text);

// Adds a line to a file of the folder.
void Append(const std::string& name, const std::string& line);

// The operator that this thread runs, for messages and counts.
const char*& CurrentOperator();

}  // namespace lockstep::dry_gpu
