#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// A folder of files, each named by its digest. Safe to use from several threads and processes.
class DigestStore {
 public:
  struct Stored {
    std::string digest;
    int64_t bytes;
    std::filesystem::file_time_type changed;
  };

  // `folder` must exist.
  explicit DigestStore(Path folder) : folder_(std::move(folder)) {}

  const Path& folder() const { return folder_; }

  // Returns the file's path, or NotFound if the store lacks it.
  absl::StatusOr<Path> Find(std::string_view digest) const;

  // Calls `produce`, and durably stores the bytes that it passes to its sink. If they do not have
  // `digest`, it stores nothing and returns DataLoss.
  absl::Status Put(std::string_view digest,
                   absl::FunctionRef<absl::Status(ByteSink)> produce) const;

  void Erase(std::string_view digest) const;
  std::vector<Stored> List() const;

 private:
  Path folder_;
};

// The NotFound error for a digest that a store lacks.
absl::Status NoSuchFile(std::string_view digest);

// Whether an error from reading a stored file means that the file is gone or damaged, and not
// merely out of reach for the moment.
inline bool IsLostFile(const absl::Status& status) {
  // EIO arrives as Unknown, and a path that is not a regular file as InvalidArgument.
  return absl::IsNotFound(status) || absl::IsDataLoss(status) || absl::IsUnknown(status) ||
         absl::IsInvalidArgument(status);
}

}  // namespace lockstep
