#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "common/io/json.h"

namespace lockstep {

// An input file of the job, open for reading.
struct InputFile {
  std::string name;  // The path as the user wrote it, for messages.
  std::shared_ptr<const File> file;

  // Parses the file as a JSON object. Errors name the file.
  absl::StatusOr<Json> ReadJson() const;
};

// Maps the paths that a job's spec names to the files that hold their content on this host.
class Inputs {
 public:
  // Records that an input lies at `location`. If `path` is a folder, `member` is the name of a file
  // within it. If `path` is a file, `member` is empty.
  void Add(const std::string& path, const std::string& member, const Path& location) {
    locations_[{path, member}] = location;
  }

  bool Has(const std::string& path, const std::string& member) const {
    return locations_.contains({path, member});
  }

  // Returns InvalidArgument if no such input was added.
  absl::StatusOr<InputFile> Open(const std::string& path, const std::string& member = "") const;

 private:
  std::map<std::pair<std::string, std::string>, Path> locations_;
};

}  // namespace lockstep
