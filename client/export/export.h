#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection.h"

namespace lockstep {

enum class ExportFormat : uint8_t {
  kConsolidated,
  kSliced,   // A file for each tensor, and an index.
  kSharded,  // The ranks' own shards with the optimizer's state, and their manifest.
};

struct ExportOptions {
  ExportFormat format = ExportFormat::kConsolidated;
  // Globs of tensors to leave out.
  std::vector<std::string> exclude;
  // Weights larger than this are split into numbered files with an index, as Transformers does. 0
  // means 5 GB for a Hugging Face model, and no limit for an archive.
  int64_t max_file_bytes = 0;
  // The checkpoint's step; by default that of the newest good checkpoint.
  std::optional<int> step = {};
  // The dtype of the floats, as --dtype spells it. If it is empty, they keep the checkpoint's.
  std::string dtype = {};
  // For a LoRA job, writes the whole model with the adapter added to its weights, in place of a
  // PEFT folder.
  bool merges = false;
};

// The values that ExportOptions::dtype takes.
std::vector<std::string> ExportDtypes();

// Refuses options that do not fit the run, so that `run --out` can do so before it trains.
absl::Status CheckExportOptions(const v1::JobSpec& run, const ExportOptions& options);

// Makes the folder for a consolidated export of the run, or refuses it as Export would.
absl::Status PrepareExportFolder(const v1::JobSpec& run, const Path& folder,
                                 const ExportOptions& options);

struct Exported {
  // The step of the checkpoint that was read.
  int step;
  std::vector<std::string> warnings;
};

// Writes the whole weights of the job's run number `run` to `folder`, or its adapter, with the
// files that Transformers or PEFT needs beside them. Each file appears whole or not at all, and
// memory does not grow with the model.
absl::StatusOr<Exported> Export(Connection& connection, const v1::Job& job, int run,
                                const Path& folder, const ExportOptions& options);

}  // namespace lockstep
