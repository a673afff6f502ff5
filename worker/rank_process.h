#pragma once

#include <array>
#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/io/subprocess.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// A running `lockstep-rank train`. The process is killed when this object is destroyed, or when the
// thread that started it ends.
class RankProcess {
 public:
  static absl::StatusOr<RankProcess> Start(const std::string& program, const v1::RankTask& task,
                                           const File& socket);

  int rank() const { return rank_; }
  // A descriptor that becomes readable when the process writes output or ends.
  int output_descriptor() const { return output_.descriptor(); }

  // Adds to `report` the lines that the process wrote since the last call, and a failure if it has
  // ended badly. Returns whether it has ended. It does not block.
  bool Poll(v1::Report& report);
  void Kill() const { process_.Signal(SIGKILL); }

 private:
  RankProcess(Subprocess process, File output, int rank)
      : process_(std::move(process)), output_(std::move(output)), rank_(rank) {}

  void EndLine(v1::Report& report);
  v1::Failure DescribeFailure(const absl::Status& end) const;

  Subprocess process_;
  File output_;
  int rank_;
  std::string line_;
  int64_t lines_ = 0;
  std::deque<v1::LogLine> last_lines_;
  // The host's count of out-of-memory kills, as sampled 10 to 20 seconds ago and up to 10 seconds
  // ago. A rise in it tells an out-of-memory kill from any other SIGKILL.
  std::array<int64_t, 2> memory_kills_ = {INT64_MAX, INT64_MAX};
  absl::Time counted_ = absl::InfinitePast();
};

}  // namespace lockstep
