#pragma once

#include <cstdint>
#include <string>

#include "common/io/file.h"

namespace lockstep {

// Where an input or a shard lies. Exactly one of `path` and `key` is set.
struct StoredFile {
  // As in FileLocation.
  std::string name;
  int64_t bytes = 0;
  Path path = {};
  // The key in object storage, and the ETag that an input had when it was stored.
  std::string key = {};
  std::string etag = {};
};

}  // namespace lockstep
