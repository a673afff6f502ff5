#pragma once

#include "absl/status/statusor.h"
#include "common/formats/safetensors.h"
#include "common/io/file.h"
#include "worker/engine/files/array.h"

namespace lockstep {

// Reads the header of a NumPy .npy file (format 1 to 3), which must hold a 1-D array of
// little-endian integers, and checks that the array is all there.
absl::StatusOr<StoredTensor> ReadNpyHeader(const Readable& file);

// Opens such a file among the job's inputs. Errors name the file.
absl::StatusOr<Array> OpenNpy(const Inputs& inputs, const std::string& path,
                              const std::string& member = "");

}  // namespace lockstep
