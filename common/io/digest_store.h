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

  // NotFound if the store lacks the file.
  absl::StatusOr<Path> Find(std::string_view digest) const;

  // Stores the bytes that `produce` gives to its sink, durably and only if they have `digest`;
  // DataLoss if they do not.
  absl::Status Put(std::string_view digest,
                   absl::FunctionRef<absl::Status(ByteSink)> produce) const;

  void Erase(std::string_view digest) const;
  std::vector<Stored> List() const;

 private:
  Path folder_;
};

absl::Status NoSuchFile(std::string_view digest);

// Whether an error in reading a stored file means that it is gone or spoilt, and not merely out of
// reach.
inline bool IsLostFile(const absl::Status& status) {
  // EIO is Unknown, and what is no regular file InvalidArgument.
  return absl::IsNotFound(status) || absl::IsDataLoss(status) || absl::IsUnknown(status) ||
         absl::IsInvalidArgument(status);
}

}  // namespace lockstep
