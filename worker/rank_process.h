#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/subprocess.h"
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

  // Adds the lines written since the last call to `report`, without blocking. Returns how the
  // process ended, if it has.
  std::optional<absl::Status> Poll(v1::Report& report);
  void Kill() const { process_.Signal(SIGKILL); }

 private:
  RankProcess(Subprocess process, File output, int rank)
      : process_(std::move(process)), output_(std::move(output)), rank_(rank) {}

  void EndLine(v1::Report& report);

  Subprocess process_;
  File output_;
  int rank_;
  std::string line_;
  int lines_ = 0;
};

}  // namespace lockstep
