// Reads YAML into any message, field for field.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace lockstep {

// Reads the YAML `text` into `message`. A refusal lists all errors, each of which starts with
// "line N: " and the path of the field.
//
// `planned` lists the keys, as "Message.key", that a later release will have. Their error says so,
// instead of suggesting another spelling.
absl::Status ParseYaml(const std::string& text, std::span<const std::string_view> planned,
                       google::protobuf::Message& message);

// Replaces the field at a dotted `path`, in which a number indexes a list, with a YAML `value`.
absl::Status SetField(std::string_view path, const std::string& value,
                      std::span<const std::string_view> planned,
                      google::protobuf::Message& message);

}  // namespace lockstep
