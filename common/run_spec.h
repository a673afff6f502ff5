// The meaning of a resolved JobSpec: one run, with every default filled in.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/ranges.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Fills in every default but the seed, the device and `cut.data`, which depend on other things.
void FillDefaults(v1::JobSpec& run);

// Checks all that needs no file. InvalidArgument names the field.
absl::Status CheckRun(const v1::JobSpec& run);

// The names and sizes, outermost first.
std::vector<std::pair<std::string, int>> AxesOf(const v1::MeshShape& mesh);

// "cut.data 4, cut.tensor 2".
std::string CutText(const v1::Cut& cut);

int RankCount(const v1::MeshShape& mesh);

// "replicate=2,shard=3", or "1 rank".
std::string MeshText(const v1::MeshShape& mesh);

// Whether a text file of this name holds a JSON object a line.
bool IsJsonLines(std::string_view path);

// A file or folder that a run reads.
struct InputPath {
  enum Kind : uint8_t { kFile, kModelFolder, kWeights, kImages };

  std::string field;  // Such as "data.tokens".
  std::string path;
  Kind kind = kFile;
};

std::vector<InputPath> InputPaths(const v1::JobSpec& run);

}  // namespace lockstep
