#pragma once

#include "absl/status/statusor.h"
#include "worker/engine/archive/nodes.h"
#include "worker/engine/archive/notes.h"
#include "worker/engine/files/zip.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// The result of reading the inputs and the tensors that an archive's graph takes.
struct Interface {
  Precision precision;
  // Maps the graph's placeholders to their values.
  NodeReader::Scope scope;
  // Maps the names in the model's state_dict to their values.
  std::map<std::string, ValueId> state;
};

// Adds the inputs, the parameters and the buffers of `program` to the model. Every buffer starts as
// a constant. May throw Json::exception.
absl::StatusOr<Interface> ReadInterface(const Zip& zip, const Json& program,
                                        const ExportNotes& notes, c10::ScalarType dtype,
                                        Model& model);

}  // namespace lockstep
