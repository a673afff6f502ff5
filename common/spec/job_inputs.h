#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "common/spec/run_spec.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Finds the files on this host that the paths of a job stand for. Their locations stay valid for as
// long as this object lives.
class JobInputs {
 public:
  // Adds the files that `run` reads from `input`, which lies at `location`. A folder of images is
  // packed into one file. Unless `root` is empty, no symbolic link may lead out of that folder.
  // Long work is cancelled when `is_wanted` returns false.
  absl::Status Add(
      const v1::JobSpec& run, const InputPath& input, const Path& location, const Path& root = {},
      const std::function<bool()>& is_wanted = [] { return true; });

  // The files, sorted by path and member.
  std::vector<v1::LocalFile> files() const;
  const std::vector<std::string>& warnings() const { return warnings_; }
  void AddWarning(std::string warning) { warnings_.push_back(std::move(warning)); }

 private:
  absl::Status AddFiles(const v1::JobSpec& run, const InputPath& input, const Path& location,
                        const Path& root, const std::function<bool()>& is_wanted);

  std::map<std::pair<std::string, std::string>, Path> locations_;
  // The nameless files that stand for folders of images.
  std::vector<File> packs_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep
