#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/io/file.h"

namespace lockstep {

// Packs a folder of images, with a folder for each class, into a zip file with no name, on the disk
// for temporary files. The same images give the same bytes. Hidden files are left out, and so are
// those that are not named as JPEG or PNG, with a line in `warnings`. Unless `bounds` is empty, no
// link may lead out of that folder. Cancelled as soon as `is_wanted` says no.
absl::StatusOr<File> PackImages(const Path& folder, const Path& bounds,
                                const std::function<bool()>& is_wanted,
                                std::vector<std::string>& warnings);

}  // namespace lockstep
