#pragma once

#include "absl/status/statusor.h"
#include "worker/engine/archive/nodes.h"
#include "worker/engine/files/zip.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// What an archive's graph takes.
struct Interface {
  Precision precision;
  NodeReader::Scope scope;
  // By the names of the model's state_dict.
  std::map<std::string, ValueId> state;
};

// Adds the inputs, the parameters and the buffers of `program` to the model. Every buffer starts as
// a constant. May throw Json::exception.
absl::StatusOr<Interface> ReadInterface(const Zip& zip, const Json& program, c10::ScalarType dtype,
                                        Model& model, RecordedShapes& shapes);

}  // namespace lockstep
