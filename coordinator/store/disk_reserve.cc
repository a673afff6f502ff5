#include "coordinator/store/disk_reserve.h"

#include <fcntl.h>

namespace lockstep {

void DiskReserve::Refill() const {
  constexpr int64_t kBytes = 16 << 20;
  constexpr int64_t kStepBytes = 256 << 10;
  const absl::StatusOr<File> file = File::Open(path_, O_WRONLY | O_CREAT);
  if (!file.ok()) return;
  int64_t size = file->Size().value_or(kBytes);
  while (size < kBytes && posix_fallocate(file->descriptor(), size, kStepBytes) == 0)
    size += kStepBytes;
}

void DiskReserve::Release() const { File::Open(path_, O_WRONLY | O_TRUNC).IgnoreError(); }

}  // namespace lockstep
