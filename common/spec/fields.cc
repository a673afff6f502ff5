#include "common/spec/fields.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/functional/function_ref.h"
#include "common/errors.h"
#include "common/formats/trace_folder.h"
#include "common/status.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using FieldList = std::vector<const FieldDescriptor*>;

FieldList FieldsOf(const Descriptor& type) {
  FieldList fields;
  for (int i = 0; i < type.field_count(); ++i) fields.push_back(type.field(i));
  return fields;
}

// The message type of `field` if job_spec.proto declares it, and otherwise null.
const Descriptor* NestedType(const FieldDescriptor& field) {
  const Descriptor* type = field.message_type();
  return type != nullptr && type->file() == field.file() ? type : nullptr;
}

FieldList FieldsWithEffect(v1::FieldRole::Effect effect) {
  FieldList fields = FieldsOf(*v1::JobSpec::descriptor());
  std::erase_if(fields, [&](const FieldDescriptor* field) { return EffectOf(*field) != effect; });
  return fields;
}

// One value that is set in a job: a singular field, or an element of a repeated one.
struct FieldValue {
  std::string Text() const {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    return field.is_repeated() ? reflection.GetRepeatedString(message, &field, index)
                               : reflection.GetString(message, &field);
  }

  int EnumNumber() const {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    return field.is_repeated() ? reflection.GetRepeatedEnumValue(message, &field, index)
                               : reflection.GetEnumValue(message, &field);
  }

  const Message& Nested() const {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    return field.is_repeated() ? reflection.GetRepeatedMessage(message, &field, index)
                               : reflection.GetMessage(message, &field);
  }

  const Message& message;
  const FieldDescriptor& field;
  int index;
  // As a job file's errors spell it, such as "model.layers[2].conv2d.padding_mode".
  std::string name;
};

// Finds the values of the wanted fields at any depth of a job. The scheduler searches every queued
// run for its data roots, so the fields that cannot lead to a wanted one are ruled out in advance.
class FieldSearch {
 public:
  using Predicate = bool (*)(const FieldDescriptor&);
  using Visitor = absl::FunctionRef<void(const FieldValue&)>;

  explicit FieldSearch(Predicate is_wanted) : is_wanted_(is_wanted) {
    AddType(*v1::JobSpec::descriptor());
  }

  void Visit(const Message& message, const std::string& prefix, Visitor visit) const {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    for (const FieldDescriptor* field : useful_.at(message.GetDescriptor())) {
      const int count = field->is_repeated() ? reflection.FieldSize(message, field)
                                             : int{reflection.HasField(message, field)};
      for (int index = 0; index < count; ++index) {
        FieldValue value = {message, *field, index, absl::StrCat(prefix, field->name())};
        if (field->is_repeated()) absl::StrAppend(&value.name, "[", index, "]");
        if (NestedType(*field) == nullptr) {
          visit(value);
        } else {
          Visit(value.Nested(), value.name + ".", visit);
        }
      }
    }
  }

 private:
  void AddType(const Descriptor& type) {
    const auto [entry, is_new] = useful_.try_emplace(&type);
    if (!is_new) return;
    for (const FieldDescriptor* field : FieldsOf(type)) {
      std::set<const Descriptor*> seen;
      if (!LeadsToWanted(*field, seen)) continue;
      entry->second.push_back(field);
      if (const Descriptor* nested = NestedType(*field)) AddType(*nested);
    }
  }

  // `seen` ends the circle from JobSpec through `compare` back to JobSpec.
  bool LeadsToWanted(const FieldDescriptor& field, std::set<const Descriptor*>& seen) const {
    const Descriptor* nested = NestedType(field);
    if (nested == nullptr) return is_wanted_(field);
    if (!seen.insert(nested).second) return false;
    return std::ranges::any_of(FieldsOf(*nested), [&](const FieldDescriptor* inner) {
      return LeadsToWanted(*inner, seen);
    });
  }

  Predicate is_wanted_;
  // For each message type, the fields that are wanted or can contain a wanted one.
  std::map<const Descriptor*, FieldList> useful_;
};

}  // namespace

v1::FieldRole::Effect EffectOf(const FieldDescriptor& field) {
  return field.options().GetExtension(v1::effect);
}

v1::FieldRole::Input InputOf(const FieldDescriptor& field) {
  return field.options().GetExtension(v1::input);
}

std::vector<std::string> DifferingFields(v1::FieldRole::Effect effect, const v1::JobSpec& a,
                                         const v1::JobSpec& b) {
  using google::protobuf::util::MessageDifferencer;
  MessageDifferencer differencer;
  differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
  std::vector<std::string> names;
  for (const FieldDescriptor* field : FieldsWithEffect(effect)) {
    if (!differencer.CompareWithFields(a, b, {field}, {field})) names.emplace_back(field->name());
  }
  return names;
}

void ClearFields(v1::FieldRole::Effect effect, v1::JobSpec& run) {
  for (const FieldDescriptor* field : FieldsWithEffect(effect))
    v1::JobSpec::GetReflection()->ClearField(&run, field);
}

std::vector<InputPath> InputPaths(const v1::JobSpec& run) {
  static const auto& search = *new FieldSearch([](const FieldDescriptor& field) {
    const v1::FieldRole::Input kind = InputOf(field);
    return kind != v1::FieldRole::INPUT_UNSPECIFIED && kind != v1::FieldRole::NOT_A_PATH;
  });
  std::vector<InputPath> paths;
  search.Visit(run, "", [&](const FieldValue& value) {
    paths.push_back({value.name, value.Text(), InputOf(value.field)});
    if (paths.back().kind != v1::FieldRole::TRACE_FOLDER) return;
    // PlanJob has made the trace's other two files the run's weights and data.
    for (const char* file : {kTraceFile, kSketchesFile})
      paths.push_back({value.name, FileOfTrace(value.Text(), file)});
  });
  return paths;
}

absl::Status CheckEnumValues(const v1::JobSpec& spec) {
  static const auto& search =
      *new FieldSearch([](const FieldDescriptor& field) { return field.enum_type() != nullptr; });
  Errors errors;
  search.Visit(spec, "", [&](const FieldValue& value) {
    if (value.field.enum_type()->FindValueByNumber(value.EnumNumber()) != nullptr) return;
    errors.Add(value.name, " has a value that this release does not know: ", value.EnumNumber());
  });
  return errors.status();
}

}  // namespace lockstep
