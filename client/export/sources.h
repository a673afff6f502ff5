// Says where the elements of each tensor of an export lie in the checkpoint.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/formats/safetensors.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// Consecutive elements of a checkpoint's tensor.
struct SourceSpan {
  const v1::Checkpoint::Tensor* tensor;
  int64_t offset;
  int64_t length;
};

struct ExportSources {
  StoredTensors tensors;
  // The spans of each of `tensors`, which laid end to end are its elements.
  std::map<std::string, std::vector<SourceSpan>> spans;
};

// Lists the model's tensors, a tied one under each of its names, and without an adapter's matrices.
// With `as_in_files`, they have the names and forms of the checkpoint's `file_tensors`. The
// checkpoint must have passed CheckManifest, and must outlive the result.
ExportSources SourcesIn(const v1::Checkpoint& checkpoint, bool as_in_files);

// Lists the tensors of adapter_model.safetensors, under the same conditions.
ExportSources SourcesOfAdapter(const v1::Checkpoint& checkpoint);

}  // namespace lockstep
