// The names that Transformers' TrainingArguments and TRL's configs give to training settings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// If `key` is such a name, returns what to write in a job instead, or that Lockstep lacks the
// feature. For example, "use optimizer.clip_norm".
std::optional<std::string> AdviceForForeignKey(std::string_view key);

}  // namespace lockstep
