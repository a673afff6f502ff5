// Reads the tensors that an archive stores. These functions may throw Json::exception.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/files/zip.h"
#include "worker/engine/models/initial_value.h"

namespace lockstep {

// A stored tensor, which is a strided view of one entry of the zip file.
struct Payload {
  std::string entry;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t offset = 0;
  bool requires_grad = false;
};

// Reads a tensor's record in the index of `folder`.
absl::StatusOr<Payload> ReadPayload(const std::string& folder, const Json& record);

// Checks that the archive has the bytes of the tensor.
absl::Status CheckPresent(const Zip& zip, const Payload& payload);

// Says where the tensor lies in the archive, with no path. The list is empty unless its elements
// lie there in row-major order.
std::vector<Extent> ExtentsOf(const Zip& zip, const Payload& payload);

// Returns a reader of the tensor's elements in row-major order.
ElementReader ReaderOf(Zip zip, Payload payload);

}  // namespace lockstep
