#include "common/spec/field_setter.h"

#include <cmath>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/proto_time.h"
#include "common/spelling.h"
#include "common/status.h"

namespace lockstep {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using google::protobuf::Struct;
using google::protobuf::Value;

const FieldDescriptor* DataField(int number) {
  return v1::Data::descriptor()->FindFieldByNumber(number);
}

// A number may also come as text, since a double cannot hold every 64-bit integer.
template <typename Integer>
absl::StatusOr<Integer> IntegerOf(const Value& value) {
  const bool is_exact = value.has_number_value() && std::abs(value.number_value()) < 0x1p53 &&
                        value.number_value() == std::floor(value.number_value());
  const std::string text =
      is_exact ? absl::StrCat(static_cast<int64_t>(value.number_value())) : value.string_value();
  if (Integer integer = 0; absl::SimpleAtoi(text, &integer)) return integer;
  return BadInput("a value must be a whole number from ", std::numeric_limits<Integer>::min(),
                  " to ", std::numeric_limits<Integer>::max(),
                  sizeof(Integer) > 4 ? ", and in quotes if it has more than 15 digits" : "");
}

absl::StatusOr<double> RealOf(const Value& value) {
  double number = value.number_value();
  if (value.has_number_value() || absl::SimpleAtod(value.string_value(), &number)) return number;
  return BadInput("a value must be a number such as 0.1 or 1e-4");
}

absl::StatusOr<bool> FlagOf(const Value& value) {
  if (value.has_bool_value()) return value.bool_value();
  return BadInput("a value must be true or false");
}

absl::StatusOr<int> EnumOf(const Value& value, const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string> names;
  for (int i = 1; i < type.value_count(); ++i) {
    names.push_back(absl::AsciiStrToLower(type.value(i)->name()));
    if (absl::EqualsIgnoreCase(names.back(), value.string_value())) return type.value(i)->number();
  }
  return BadInput("a value must be one of ", absl::StrJoin(names, ", "));
}

absl::Status StoreScalar(const Value& value, const FieldDescriptor* field, Message& message) {
  const Reflection& reflection = *message.GetReflection();
  const auto store = [&](auto set, auto add, const auto& read) -> absl::Status {
    if (!read.ok()) return read.status();
    field->is_repeated() ? (reflection.*add)(&message, field, *read)
                         : (reflection.*set)(&message, field, *read);
    return absl::OkStatus();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return store(&Reflection::SetInt32, &Reflection::AddInt32, IntegerOf<int32_t>(value));
    case FieldDescriptor::CPPTYPE_INT64:
      return store(&Reflection::SetInt64, &Reflection::AddInt64, IntegerOf<int64_t>(value));
    case FieldDescriptor::CPPTYPE_UINT64:
      return store(&Reflection::SetUInt64, &Reflection::AddUInt64, IntegerOf<uint64_t>(value));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return store(&Reflection::SetDouble, &Reflection::AddDouble, RealOf(value));
    case FieldDescriptor::CPPTYPE_BOOL:
      return store(&Reflection::SetBool, &Reflection::AddBool, FlagOf(value));
    case FieldDescriptor::CPPTYPE_ENUM:
      return store(&Reflection::SetEnumValue, &Reflection::AddEnumValue,
                   EnumOf(value, *field->enum_type()));
    default:
      if (!value.has_string_value()) return BadInput("a value must be text; put it in quotes");
      field->is_repeated() ? reflection.AddString(&message, field, value.string_value())
                           : reflection.SetString(&message, field, value.string_value());
      return absl::OkStatus();
  }
}

absl::Status StoreMapEntry(const std::string& key, const Value& value, const FieldDescriptor* field,
                           Message& message) {
  if (field->message_type()->map_value()->message_type() != nullptr)
    return BadInput(field->name(), " cannot be set here");
  Message& entry = *message.GetReflection()->AddMessage(&message, field);
  entry.GetReflection()->SetString(&entry, field->message_type()->map_key(), key);
  return StoreScalar(value, field->message_type()->map_value(), entry);
}

absl::Status StoreAt(std::span<const std::string> steps, const Value& value, Message& message);

absl::Status StoreMessage(const Value& value, Message& message) {
  if (auto* time = DynamicCastMessage<google::protobuf::Duration>(&message)) {
    absl::Duration duration = absl::Seconds(value.number_value());
    if (!value.has_number_value() && !absl::ParseDuration(value.string_value(), &duration))
      return BadInput("a value must be seconds, or a time such as 90s, 10m or 1h30m");
    *time = ToProto(duration);
    return absl::OkStatus();
  }
  // Where one of several kinds is chosen, `relu` is short for `{relu: {}}`.
  if (value.has_string_value() && message.GetDescriptor()->FindOneofByName("kind") != nullptr) {
    Value empty;
    empty.mutable_struct_value();
    return StoreAt({&value.string_value(), 1}, empty, message);
  }
  if (!value.has_struct_value()) return BadInput("a value must be a mapping, as in {key: value}");
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (const auto& [key, item] : value.struct_value().fields()) {
    const FieldDescriptor* field = type.FindFieldByName(key);
    if (field != nullptr && field->real_containing_oneof() != nullptr &&
        message.GetReflection()->HasOneof(message, field->real_containing_oneof()))
      return BadInput(key, " cannot be given with another of its kind; keep one");
    RETURN_IF_ERROR(StoreAt({&key, 1}, item, message));
    // As in a job file, a key with no value stands for an empty mapping.
    if (item.has_null_value() && field != nullptr && !field->is_repeated() &&
        field->message_type() != nullptr)
      message.GetReflection()->MutableMessage(&message, field);
  }
  return absl::OkStatus();
}

absl::Status StoreField(const Value& value, const FieldDescriptor* field, Message& message) {
  const Reflection& reflection = *message.GetReflection();
  if (field->is_map()) {
    if (!value.has_struct_value()) return BadInput("a value must be a mapping, as in {key: value}");
    for (const auto& [key, item] : value.struct_value().fields())
      RETURN_IF_ERROR(StoreMapEntry(key, item, field, message));
    return absl::OkStatus();
  }
  if (!field->is_repeated()) {
    return field->message_type() == nullptr
               ? StoreScalar(value, FieldForText(field, value.string_value()), message)
               : StoreMessage(value, *reflection.MutableMessage(&message, field));
  }
  if (!value.has_list_value())
    return BadInput("a value must itself be a list, as in [[a, b], [c]]");
  for (const Value& item : value.list_value().values()) {
    RETURN_IF_ERROR(field->message_type() == nullptr
                        ? StoreScalar(item, field, message)
                        : StoreMessage(item, *reflection.AddMessage(&message, field)));
  }
  return absl::OkStatus();
}

absl::StatusOr<const FieldDescriptor*> FieldNamed(const std::string& key,
                                                  const google::protobuf::Descriptor& type) {
  if (const FieldDescriptor* field = type.FindFieldByName(key)) return field;
  std::vector<std::string> names;
  names.reserve(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
  return BadInput(key, " is an unknown key",
                  names.empty() ? "" : "; did you mean " + Nearest(key, names) + "?");
}

absl::Status StoreAt(std::span<const std::string> steps, const Value& value, Message& message) {
  if (steps.empty()) {
    message.Clear();
    return StoreMessage(value, message);
  }
  const std::string& key = steps[0];
  const auto rest = steps.subspan(1);
  if (auto* settings = DynamicCastMessage<Struct>(&message)) {
    Value& entry = (*settings->mutable_fields())[key];
    if (!rest.empty()) return StoreAt(rest, value, *entry.mutable_struct_value());
    entry = value;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const FieldDescriptor* field, FieldNamed(key, *message.GetDescriptor()));
  if (rest.empty()) {
    ClearToReplace(field, message);
    return value.has_null_value() ? absl::OkStatus() : StoreField(value, field, message);
  }
  if (field->is_map()) return StoreMapEntry(absl::StrJoin(rest, "."), value, field, message);
  if (field->message_type() == nullptr) return BadInput(key, " has no parts; set it whole");
  const Reflection& reflection = *message.GetReflection();
  if (!field->is_repeated())
    return StoreAt(rest, value, *reflection.MutableMessage(&message, field));
  const int size = reflection.FieldSize(message, field);
  int index = 0;
  if (!absl::SimpleAtoi(rest[0], &index) || index < 0 || index >= size)
    return BadInput(key, " has ", size, " entries; follow it with an index from 0");
  return StoreAt(rest.subspan(1), value,
                 *reflection.MutableRepeatedMessage(&message, field, index));
}

}  // namespace

absl::Status SetToValue(std::string_view path, const Value& value, v1::JobSpec& job) {
  constexpr size_t kMostParts = 24;
  const std::vector<std::string> steps = absl::StrSplit(path, '.');
  if (steps.size() > kMostParts) return BadInput("a path has more than ", kMostParts, " parts");
  return Within(path, StoreAt(steps, value, job));
}

const FieldDescriptor* FieldForText(const FieldDescriptor* field, std::string_view text) {
  const bool is_folder = field == DataField(v1::Data::kTokenizerFieldNumber) && !text.empty() &&
                         !absl::EqualsIgnoreCase(text, "bytes");
  return is_folder ? DataField(v1::Data::kTokenizerFolderFieldNumber) : field;
}

void ClearToReplace(const FieldDescriptor* field, Message& message) {
  message.GetReflection()->ClearField(&message, field);
  if (field == DataField(v1::Data::kTokenizerFieldNumber))
    message.GetReflection()->ClearField(&message, DataField(v1::Data::kTokenizerFolderFieldNumber));
}

}  // namespace lockstep
