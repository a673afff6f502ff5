#pragma once

#include <string>
#include <vector>

#include "common/file.h"

namespace lockstep {

// Packs a folder of images, with a folder for each class, into a zip file with no name, on the disk
// for temporary files. The same images give the same bytes. Hidden files are left out, and so are
// those that are not named as JPEG or PNG, with a line in `warnings`.
absl::StatusOr<File> PackImages(const Path& folder, std::vector<std::string>& warnings);

}  // namespace lockstep
