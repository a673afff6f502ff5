// What the fields of a job are for. All of it is read from the options `effect` and `input` in
// job_spec.proto, so a new field is declared there and in no list here.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The option's value, or the UNSPECIFIED one if the field does not state it.
v1::FieldRole::Effect EffectOf(const google::protobuf::FieldDescriptor& field);
v1::FieldRole::Input InputOf(const google::protobuf::FieldDescriptor& field);

// The names of the top-level fields that have `effect` and differ between `a` and `b`, in the order
// of their declaration. An unset field equals one that is set to its zero value.
std::vector<std::string> DifferingFields(v1::FieldRole::Effect effect, const v1::JobSpec& a,
                                         const v1::JobSpec& b);

// Clears every top-level field that has `effect`.
void ClearFields(v1::FieldRole::Effect effect, v1::JobSpec& run);

// A file or folder that a run reads.
struct InputPath {
  // The field that names it, such as "validation.data.tokens".
  std::string field;
  // The path as `Job.inputs` spells it.
  std::string path;
  // A TRACE_FOLDER stands for the files of single steps, of which there may be none.
  v1::FieldRole::Input kind = v1::FieldRole::SINGLE_FILE;
};

// The inputs that the fields of `run` name, in the order of the fields' declaration.
std::vector<InputPath> InputPaths(const v1::JobSpec& run);

// Returns InvalidArgument, which names the field, if an enum at any depth has a number that this
// release does not define. A client of a later release can send one.
absl::Status CheckEnumValues(const v1::JobSpec& spec);

}  // namespace lockstep
