#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "common/io/json.h"

struct zip;

namespace lockstep {

// A zip file that holds a .pt2 archive or a folder of images. All entries lie in one top folder,
// which their names here leave out. Entries must be stored without compression, as PyTorch stores
// them, so none can be larger than the file. Not thread-safe.
class Zip {
 public:
  // `writer` names the tool that should have written the file, for the advice in error messages.
  static absl::StatusOr<Zip> Open(std::shared_ptr<const Readable> file, std::string_view writer);

  // The folder of the first entry, with its slash.
  const std::string& top_folder() const { return top_; }
  std::vector<std::string> Names() const;
  // The full names of the entries that Names leaves out, and that cannot be read.
  std::vector<std::string> NamesOutsideTopFolder() const;
  bool Has(const std::string& name) const;
  // Returns InvalidArgument if the entry is missing or compressed.
  absl::StatusOr<int64_t> Size(const std::string& name) const;
  // Reads exactly `size` bytes of an entry, from `offset` on.
  absl::Status ReadAt(const std::string& name, int64_t offset, int64_t size,
                      void* destination) const;
  // Returns the position in the file of the first byte of an entry that is not empty.
  absl::StatusOr<int64_t> OffsetOf(const std::string& name) const;
  // Reads a whole entry. One that is larger than 1 GiB is refused.
  absl::StatusOr<std::string> ReadAll(const std::string& name) const;
  absl::StatusOr<Json> ReadJson(const std::string& name) const;

 private:
  std::vector<std::string> FullNames() const;

  std::shared_ptr<zip> zip_;
  std::string top_;
  std::string writer_;
  int64_t file_bytes_ = 0;
  const int64_t* position_ = nullptr;  // Where libzip's last read of the file ended.
};

}  // namespace lockstep
