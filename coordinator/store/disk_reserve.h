#pragma once

#include <utility>

#include "absl/status/status.h"
#include "common/io/file.h"

namespace lockstep {

// Disk space that is held back, so that jobs can be ended and deleted once the rest is full.
class Reserve {
 public:
  // An empty path holds nothing.
  explicit Reserve(Path path = {}) : path_(std::move(path)) { Take(); }

  // Takes as much of the space as is free.
  void Take() const;
  void Release() const;

 private:
  Path path_;
};

}  // namespace lockstep
