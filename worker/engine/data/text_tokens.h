#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/files/array.h"
#include "worker/engine/graph/signature.h"

namespace lockstep {

// How much of a text's tokenising is wanted. The whole file is checked in any case.
struct TextWork {
  enum Kind : uint8_t {
    kCheck,  // Only far enough to know that there is a sample.
    kCount,
    kStore,  // Into a file in `folder`, which the ranks of a host share and the first one writes.
  };

  Kind kind = kCheck;
  Path folder = {};
};

struct TextSource {
  v1::Data spec;
  std::string model_folder;
  Bounds ids;
  std::optional<int64_t> end_token;
};

// The tokens of `source.spec.text`. They can be read only if they were stored.
absl::StatusOr<Array> TokensOfText(const TextSource& source, const Inputs& inputs,
                                   const TextWork& work);

}  // namespace lockstep
