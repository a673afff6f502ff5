// Opens the files of `tokens`, `text`, `tensors` and a `prepared` folder with labels as a table
// with a row for each sample.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/data/text_tokens.h"
#include "worker/engine/files/array.h"

namespace lockstep {

struct Table {
  // The arrays whose shapes and dtypes fit the model's input of the same name.
  std::map<std::string, Array> arrays;
  // What is wrong with all the others, and which inputs have no array. Each names the file.
  std::vector<std::string> faults;
  std::vector<std::string> warnings;
};

// Matches the file that `source.spec` names with `wanted`, the model's inputs. It looks at no
// element of `tokens` or `tensors`. InvalidArgument means that the file cannot be read at all.
absl::StatusOr<Table> OpenTable(TextSource source, const std::vector<Input>& wanted,
                                const Inputs& inputs, const TextWork& work);

// Lists the inputs' names for a message.
std::string InputNames(const std::vector<Input>& wanted);

// Returns the ids that the model's `input_ids` takes, or InvalidArgument if it has no such input.
absl::StatusOr<Bounds> AcceptedTokens(const std::vector<Input>& wanted);

}  // namespace lockstep
