#include "common/io/readable.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {

absl::Status Readable::Stream(int64_t offset, int64_t size, ByteSink sink) const {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::string chunk;
  for (int64_t done = 0; done < size; done += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, size - done));
    RETURN_IF_ERROR(ReadAt(offset + done, std::ssize(chunk), chunk.data()));
    RETURN_IF_ERROR(sink(chunk));
  }
  return absl::OkStatus();
}

absl::Status Readable::StreamAll(ByteSink sink) const {
  ASSIGN_OR_RETURN(const int64_t size, Size());
  return Stream(0, size, sink);
}

absl::StatusOr<std::string> Readable::ReadAll(int64_t limit) const {
  ASSIGN_OR_RETURN(const int64_t size, Size());
  if (size > limit) return BadInput(name(), " has ", size, " bytes; the limit is ", limit);
  std::string content(size, '\0');
  RETURN_IF_ERROR(ReadAt(0, size, content.data()));
  return content;
}

}  // namespace lockstep
