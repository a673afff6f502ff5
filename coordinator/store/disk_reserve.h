#pragma once

#include <utility>

#include "common/io/file.h"

namespace lockstep {

// A file that holds back 16 MiB of the disk. Releasing it gives the database enough room to end
// and delete jobs when the disk is otherwise full.
class DiskReserve {
 public:
  // With an empty path, no space is reserved.
  explicit DiskReserve(Path path = {}) : path_(std::move(path)) { Refill(); }

  // Grows the file towards its full size, as far as the disk has room.
  void Refill() const;
  void Release() const;

 private:
  Path path_;
};

}  // namespace lockstep
