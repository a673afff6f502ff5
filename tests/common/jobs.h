// Valid jobs, which each test changes in one respect.
#pragma once

#include <string>

#include "lockstep/v1/job_spec.pb.h"
#include "tests/common/support.h"

namespace lockstep {

inline constexpr char kLanguageJob[] = R"(
  model { llama {} }
  data { tokens: "tokens.npy" sequence_length: 9 }
  steps: 3
  batch_size: 8
  optimizer { adamw {} })";

inline constexpr char kLayersJob[] = R"(
  model { layers { linear { in_features: 4 out_features: 2 } } }
  loss { mse {} }
  data { synthetic { samples: 16 shape: 4 } }
  steps: 3
  batch_size: 8
  optimizer { sgd {} })";

inline constexpr char kClassifierJob[] = R"(
  model { regnet { preset: Y_400MF } head { classifier { classes: 3 } } }
  loss { cross_entropy {} }
  data { images: "photos" crops { size: 8 } }
  steps: 3
  batch_size: 8
  optimizer { sgd {} })";

inline constexpr char kSwavJob[] = R"(
  model { regnet { preset: Y_400MF } head { swav { widths: [8, 4] prototypes: 5 } } }
  loss { swav {} }
  data { images: "photos" crops { size: 8 count: 2 } }
  steps: 3
  batch_size: 8
  optimizer { sgd {} })";

// Returns `base` with `changes` merged in, after clearing the top-level field named `without`.
inline v1::JobSpec Job(const char* base, const std::string& changes = "",
                       const std::string& without = "") {
  auto job = Proto<v1::JobSpec>(base);
  if (!without.empty())
    v1::JobSpec::GetReflection()->ClearField(&job,
                                             v1::JobSpec::descriptor()->FindFieldByName(without));
  job.MergeFrom(Proto<v1::JobSpec>(changes));
  return job;
}

}  // namespace lockstep
