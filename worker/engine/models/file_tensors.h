#pragma once

#include "worker/engine/models/model.h"
#include "worker/engine/models/weight_files.h"

namespace lockstep {

// Gives weights that have the names and forms of a Transformers model's files those of its class,
// as `from_pretrained` does. No value is read. A tensor of the class is made only if the weights
// have all of its parts; all other entries stay as they are.
Weights ConvertFileTensors(Weights weights, const Model& model);

}  // namespace lockstep
