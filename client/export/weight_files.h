// Writes whole tensors as safetensors files.
#pragma once

#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/export/checkpoint_reader.h"
#include "client/export/merger.h"
#include "client/export/sources.h"

namespace lockstep {

// The tensors of each file, by the file's name.
using WeightFiles = std::map<std::string, StoredTensors>;

// Divides the tensors among files that are named as Transformers names them.
WeightFiles SplitIntoFiles(const StoredTensors& tensors, int64_t max_file_bytes);

// Writes the files, and an index if there are several. `merger` may be null. It calls
// `before_commit` once the weights can no longer be refused, and no file appears before that.
absl::Status WriteWeights(CheckpointReader& reader, const ExportSources& sources, Merger* merger,
                          WeightFiles layout, const Path& folder,
                          absl::FunctionRef<absl::Status()> before_commit);

}  // namespace lockstep
