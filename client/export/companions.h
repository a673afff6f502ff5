// Makes the files that go with an export's weights agree with the job.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/io/json.h"

namespace lockstep {

// The content of files, by their paths within a model's folder.
using FolderContent = std::map<std::string, std::string>;

// Carries a job's settings into the files that repeat them. `files` holds the model folder's
// config.json and companions, `config` is the config that the job trained with, and `overridden`
// has the keys of its `model.config`. A file in which nothing changes keeps its bytes. A warning
// says where the tokenizer cannot simply follow.
//   InvalidArgument: a file that may repeat a setting is damaged. That file is left as it is.
absl::Status RepeatOverrides(const Json& config, const std::set<std::string>& overridden,
                             FolderContent& files, std::vector<std::string>& warnings);

}  // namespace lockstep
