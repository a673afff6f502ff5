#pragma once

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// The model in an archive of torch.export.save, with floats of `dtype`. The file is untrusted: no
// pickle is read, and every size is checked against the bytes present. InvalidArgument names what
// cannot be loaded, with the user's source line where the archive has it.
absl::StatusOr<Model> ImportArchive(const File& file, at::ScalarType dtype);

}  // namespace lockstep
