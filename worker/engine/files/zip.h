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

// The zip file of a .pt2 archive or of images. Names leave out its one top folder. Entries must be
// stored without compression, as PyTorch stores them, so none can be larger than the file. Not
// thread-safe.
class Zip {
 public:
  // Errors advise to make the file with `writer`.
  static absl::StatusOr<Zip> Open(const File& file, std::string_view writer);

  std::vector<std::string> Names() const;
  bool Has(const std::string& name) const;
  absl::StatusOr<int64_t> Size(const std::string& name) const;
  absl::Status ReadAt(const std::string& name, int64_t offset, int64_t size,
                      void* destination) const;
  // At most 1 GiB.
  absl::StatusOr<std::string> ReadAll(const std::string& name) const;
  absl::StatusOr<Json> ReadJson(const std::string& name) const;

 private:
  std::shared_ptr<zip> zip_;
  std::string top_;
  std::string writer_;
  int64_t file_bytes_ = 0;
};

}  // namespace lockstep
