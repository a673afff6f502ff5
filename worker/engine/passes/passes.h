// The stage of passes, which lies between reading or building a model and partitioning it.
//
// A pass is a function that checks a graph, or rewrites it with a GraphEditor. It leaves alone a
// graph that has nothing for it to do, so one list serves built-in and imported models alike.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "worker/engine/models/model.h"

namespace lockstep {

struct PassOptions {
  // Whether the operators of an imported model that relate rows get those of all micro-batches.
  bool whole_batch = false;
  // If set, it rewrites the graph once that has its units and its random sites.
  std::function<absl::Status(Model&)> adapt = nullptr;
};

// Runs all passes on a model that has its loss. Afterwards its graph has units and fixed random
// sites; those that it had before are kept.
//   InvalidArgument: the model cannot be trained. The message calls the model "it".
absl::Status RunPasses(Model& model, const PassOptions& options = {});

}  // namespace lockstep
