// The rank program. Workers and clients start it; see rank.proto for what each mode reads and
// writes.
#include <unistd.h>

#include <iostream>

#include "absl/log/initialize.h"
#include "common/version.h"
#include "worker/engine/device/device.h"
#include "worker/engine/modes.h"

namespace lockstep {
namespace {

int Main(std::string_view mode) {
  absl::InitializeLog();
  if (const absl::Status status = CheckThreadsVariable(); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 2;
  }
  v1::CheckTask check;
  v1::TokeniseTask tokenise;
  v1::RankTask train;
  if (mode == "devices") AnswerAndExit(DescribeDevices());
  if (mode == "check" && check.ParseFromFileDescriptor(STDIN_FILENO))
    AnswerAndExit(CheckRuns(check));
  if (mode == "tokenise" && tokenise.ParseFromFileDescriptor(STDIN_FILENO))
    AnswerAndExit(Tokenise(tokenise));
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
