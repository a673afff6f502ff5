#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace lockstep {

// Takes the next bytes of a stream.
using ByteSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Bytes that can be read at any offset, as those of a file can. Reads are thread-safe.
class Readable {
 public:
  virtual ~Readable() = default;

  // What errors call the bytes, such as their path.
  virtual const std::string& name() const = 0;

  virtual absl::StatusOr<int64_t> Size() const = 0;

  // Reads exactly `size` bytes; DataLoss if the bytes end first.
  virtual absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const = 0;

  // Announces a later read, so that remote bytes can be fetched in few requests.
  virtual void WillRead(int64_t /*offset*/, int64_t /*size*/) const {}

  // Passes `size` bytes to `sink`, at most 1 MiB at a time.
  absl::Status Stream(int64_t offset, int64_t size, ByteSink sink) const;
  absl::Status StreamAll(ByteSink sink) const;

  // Returns the whole content, or InvalidArgument if it has more than `limit` bytes.
  absl::StatusOr<std::string> ReadAll(int64_t limit) const;
};

}  // namespace lockstep
