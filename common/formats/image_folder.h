#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/io/file.h"

namespace lockstep {

// Packs a folder that has a subfolder of images for each class into a nameless temporary zip file.
// The same images always give the same bytes.
//
// Hidden files and folders are left out, and so are files that are not named as JPEG, PNG or WebP
// or that are in no class. Each of the two kinds adds a line to `warnings`; the files that macOS
// adds to folders do not count. InvalidArgument lists all classes that have no image, and all
// images that cannot be opened. Unless `bounds` is empty, no symbolic link may lead out of that
// folder. Returns Cancelled as soon as `is_wanted` returns false. The file lies on the disk of
// `scratch`, which is by default TMPDIR.
absl::StatusOr<File> PackImages(const Path& folder, const Path& bounds,
                                const std::function<bool()>& is_wanted,
                                std::vector<std::string>& warnings, const Path& scratch = {});

// Returns a digest of the name and the ChangeStamp of each image that PackImages would pack. It
// reads no image, and has the errors and warnings of PackImages.
absl::StatusOr<std::string> StampOfImages(const Path& folder, const Path& bounds,
                                          const std::function<bool()>& is_wanted,
                                          std::vector<std::string>& warnings);

}  // namespace lockstep
