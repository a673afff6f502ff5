// Applies the keys that a job gives to a config of Transformers, where one setting may have several
// spellings.
#pragma once

#include "absl/status/status.h"
#include "common/io/json.h"

namespace lockstep {

// Refuses two values for one setting, of which Transformers would silently take one.
absl::Status CheckOneSpelling(const Json& given);

// Puts `changes` into `config`. Each other spelling of a changed setting gets the new value too, or
// is removed.
void ApplyOverrides(const Json& changes, Json& config);

}  // namespace lockstep
