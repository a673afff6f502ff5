#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "common/io/json.h"

namespace lockstep {

// An open input of the job.
struct InputFile {
  std::string name;  // As the user knows it.
  std::shared_ptr<const File> file;

  // Errors name the file.
  absl::StatusOr<Json> ReadJson() const;
};

// Finds the paths of a job's spec on this host.
class Inputs {
 public:
  // `member` is a file's name within the folder `path`, or empty if `path` is the file.
  void Add(const std::string& path, const std::string& member, const Path& location) {
    locations_[{path, member}] = location;
  }

  bool Has(const std::string& path, const std::string& member) const {
    return locations_.contains({path, member});
  }

  absl::StatusOr<InputFile> Open(const std::string& path, const std::string& member = "") const;

 private:
  std::map<std::pair<std::string, std::string>, Path> locations_;
};

}  // namespace lockstep
