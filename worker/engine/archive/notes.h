// Reads extra/lockstep.json, in which our Python package tells what an archive's own format cannot.
// These functions may throw Json::exception.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "worker/engine/files/zip.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// A tensor of which the archive has only the shape, as it was exported from the meta device.
struct AbsentTensor {
  // The first of its names, which tied tensors share.
  std::string first_name;
  // Is unset if only loaded weights can give the tensor its values.
  std::optional<InitialValue> initial;
};

class ExportNotes {
 public:
  // An archive with no notes gets empty ones.
  static absl::StatusOr<ExportNotes> Read(const Zip& zip);

  // Whether a block with autocast disabled runs without autocast. That holds from version 2 on, as
  // it would change the bits of earlier archives.
  bool suspends_autocast() const { return notes_.value("version", 0) >= 2; }

  std::optional<AbsentTensor> FindAbsent(const std::string& name) const;

  // Adds what the notes say of the model as a whole. It must have its inputs and its state, and
  // its floats must have `dtype`.
  absl::Status Describe(at::ScalarType dtype, Model& model) const;

 private:
  Json notes_ = Json::object();
};

}  // namespace lockstep
