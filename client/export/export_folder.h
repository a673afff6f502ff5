// Readies a folder for an export, so that no loader mixes the export with what the folder held.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/export/companions.h"
#include "common/io/file.h"

namespace lockstep {

// Makes the folder for weights that a loader finds through one of the files `entries`. It refuses
// a folder with weights in another form, which a loader might prefer and which only the user should
// remove.
absl::Status PrepareFolder(const Path& folder, std::initializer_list<std::string_view> entries);

// Removes the weights of an earlier export, `entry` first, and writes `files`. The caller then
// writes its weights, `entry` last, so that an interrupted export cannot be loaded.
//
// If the folder held an earlier model's config or adapter, each file that Transformers would load
// and that `files` lacks is renamed to NAME.stale, with a warning. It is not removed, since the
// user may have written it.
absl::Status ReplaceFiles(const Path& folder, std::string_view entry, const FolderContent& files,
                          std::vector<std::string>& warnings);

}  // namespace lockstep
