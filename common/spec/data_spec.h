// The defaults and rules of a run's data.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The names of the sources that `model` states. A sound model has one.
std::vector<std::string> ModelSources(const v1::Model& model);

// Gives the validation's `data` the settings that it inherits from the training data.
void FillValidationDefaults(const v1::Data& training, v1::Data& data);

// The part of CheckRun that concerns one `data`, whose path in the job is `field`.
absl::Status CheckData(const std::string& field, const v1::Data& data, const v1::Model& model);

// Whether `data` or a source of its mix is a `dataset`, which a client must still tokenise.
bool HasDataset(const v1::Data& data);

// The input folder that holds the tokenizer for `data`, or "" if there is none.
const std::string& TokenizerFolder(const v1::Data& data, const v1::Model& model);

// Whether a text file of this name holds one JSON object on each line.
bool IsJsonLines(std::string_view path);

}  // namespace lockstep
