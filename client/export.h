#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "client/connection.h"

namespace lockstep {

// Writes the whole weights of the job's run number `run` to `folder`, with the files that
// Transformers needs beside them. Tensors that match a glob of `exclude` are left out. Each file
// appears whole or not at all, and memory does not grow with the model.
absl::Status Export(Connection& connection, const v1::Job& job, int run, const Path& folder,
                    std::span<const std::string> exclude);

}  // namespace lockstep
