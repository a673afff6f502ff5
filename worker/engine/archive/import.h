#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Reads the model in an archive of torch.export.save, with floats of `dtype`. The model has its
// loss, and needs RunPasses before it can train.
//
// The file is untrusted: no pickle is read, and every size is checked against the bytes present.
//   InvalidArgument: something cannot be loaded. The message has the user's source line, if known.
absl::StatusOr<Model> ImportArchive(const std::shared_ptr<const Readable>& file,
                                    at::ScalarType dtype);

}  // namespace lockstep
