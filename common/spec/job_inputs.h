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

// The files on this host behind the paths of a job. Their locations last as long as it does.
class JobInputs {
 public:
  // Adds those that `run` reads of `input`, which lies at `location`. Unless `root` is empty, no
  // link may lead out of it. Work that takes long ends when `is_wanted` says no.
  absl::Status Add(
      const v1::JobSpec& run, const InputPath& input, const Path& location, const Path& root = {},
      const std::function<bool()>& is_wanted = [] { return true; });

  // By path and member.
  std::vector<v1::LocalFile> files() const;
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  absl::Status AddFiles(const v1::JobSpec& run, const InputPath& input, const Path& location,
                        const Path& root, const std::function<bool()>& is_wanted);

  std::map<std::pair<std::string, std::string>, Path> locations_;
  // The nameless files that stand for folders of images.
  std::vector<File> packs_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep
