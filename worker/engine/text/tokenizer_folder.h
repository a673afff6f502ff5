#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/text/tokenizer.h"

namespace lockstep {

// Parses a JSON file of a folder, given its name. The result is an empty object if the folder has
// no such file.
using JsonFileReader = absl::FunctionRef<absl::StatusOr<Json>(const std::string& name)>;

// Reads the tokenizer.json of a Hugging Face folder, with the tokens that Transformers adds from
// tokenizer_config.json, special_tokens_map.json and added_tokens.json. A setting of those files
// that changes the ids in another way is refused. `folder` serves only to name files in errors.
absl::StatusOr<Tokenizer> ReadTokenizerFolder(const std::string& folder, JsonFileReader read);

}  // namespace lockstep
