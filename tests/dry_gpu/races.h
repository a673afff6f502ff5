// Finds work that touches the buffer of a transfer without being ordered before or after it.
#pragma once

#include <cstddef>

#include "tests/dry_gpu/gpu.h"

namespace lockstep::dry_gpu {

struct Access {
  const void* begin = nullptr;
  size_t bytes = 0;
  bool writes = false;
  bool is_transfer = false;
};

// Records an access by the stream's last piece of work, and reports any race that it causes. The
// caller must hold a Lock.
void Touch(const CUstream_st& stream, Access access);

}  // namespace lockstep::dry_gpu
