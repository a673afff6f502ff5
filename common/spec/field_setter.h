// Sets a field of a job by its dotted path, for the values of a sweep.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/struct.pb.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Replaces the field at `path`, in which a number indexes a list, with a value that is spelled as
// in a job file. Null clears the field. An InvalidArgument error starts with the path.
absl::Status SetToValue(std::string_view path, const google::protobuf::Value& value,
                        v1::JobSpec& job);

// A job file gives a tokenizer's folder as `tokenizer`. If `field` is that one and `text` is none
// of its enum's values, this returns `tokenizer_folder`, and otherwise `field`.
const google::protobuf::FieldDescriptor* FieldForText(
    const google::protobuf::FieldDescriptor* field, std::string_view text);

// Clears a field before it is replaced. For `tokenizer`, that covers `tokenizer_folder` too.
void ClearToReplace(const google::protobuf::FieldDescriptor* field,
                    google::protobuf::Message& message);

}  // namespace lockstep
