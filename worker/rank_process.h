#pragma once

#include <array>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/io/subprocess.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// A running `lockstep-rank train`. It dies with this object, or with the thread that started it.
class RankProcess {
 public:
  static absl::StatusOr<RankProcess> Start(const std::string& program, const v1::RankTask& task,
                                           const File& socket);

  int rank() const { return rank_; }
  // Readable when there is output, or when the process has ended.
  int output_descriptor() const { return output_.descriptor(); }

  // Adds to `report` the lines written since the last call, and how the process ended if that was
  // not well. Says whether it has ended. It does not block.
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
  int lines_ = 0;
  // The host's count of processes killed for want of memory, 10 to 20 seconds ago and since.
  std::array<int64_t, 2> memory_kills_ = {INT64_MAX, INT64_MAX};
  absl::Time counted_ = absl::InfinitePast();
};

}  // namespace lockstep
