#pragma once

#include <functional>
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
  std::shared_ptr<const Readable> file;

  // Parses the file as a JSON object. Errors name the file.
  absl::StatusOr<Json> ReadJson() const;
  // Returns the SHA-256 of the file.
  absl::StatusOr<std::string> Digest() const;
};

// Maps the paths that a job's spec names to the files that hold their content on this host.
class Inputs {
 public:
  // Records that an input lies at `location`. If `path` is a folder, `member` is the name of a file
  // within it. If `path` is a file, `member` is empty.
  void Add(const std::string& path, const std::string& member, const Path& location);

  // The same for an input that `open` opens.
  using Opener = std::function<absl::StatusOr<std::shared_ptr<const Readable>>()>;
  void AddOpener(const std::string& path, const std::string& member, Opener open) {
    openers_[{path, member}] = std::move(open);
  }

  bool Has(const std::string& path, const std::string& member) const {
    return openers_.contains({path, member});
  }

  // Returns InvalidArgument if no such input was added.
  absl::StatusOr<InputFile> Open(const std::string& path, const std::string& member = "") const;

 private:
  std::map<std::pair<std::string, std::string>, Opener> openers_;
};

}  // namespace lockstep
