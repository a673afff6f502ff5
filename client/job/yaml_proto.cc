#include "client/job/yaml_proto.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/job/key_advisor.h"
#include "common/errors.h"
#include "common/io/json.h"
#include "common/proto_time.h"
#include "common/spec/field_setter.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/struct.pb.h"
#include "yaml-cpp/yaml.h"

namespace lockstep {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Struct;
using google::protobuf::Value;

// Without these limits, YAML's aliases would let a short text stand for a huge or endless tree.
constexpr int kMaxDepth = 24;
constexpr int kMaxValues = 100'000;

// A list of errors is for a terminal, and may fill about a screen or two.
constexpr size_t kMostErrorBytes = 8000;

std::string Shortened(std::string_view text) {
  constexpr size_t kMostBytes = 200;
  return text.size() <= kMostBytes ? std::string(text)
                                   : ValidUtf8(text.substr(0, kMostBytes)) + "...";
}

// A YAML node, and the path and line by which errors name it.
struct Place {
  YAML::Node node;
  std::string path;
  int line = 0;  // 0 for a value from the command line.
  int depth = 0;

  template <typename... Parts>
  absl::Status Error(const Parts&... parts) const {
    return BadInput(line > 0 ? absl::StrCat("line ", line, ": ") : "",
                    path.empty() ? "the file" : Shortened(path), parts...);
  }

  // Says what the node holds, for an error.
  std::string Found() const {
    if (node.IsScalar()) return absl::StrCat("\"", Shortened(node.Scalar()), "\"");
    return node.IsNull() ? "empty" : node.IsMap() ? "a mapping" : "a list";
  }

  Place Child(const YAML::Node& child, std::string_view step, const YAML::Mark& mark) const {
    return {child, absl::StrCat(path, path.empty() || step.starts_with('[') ? "" : ".", step),
            line > 0 ? mark.line + 1 : 0, depth + 1};
  }
};

using Entries = std::vector<std::pair<std::string, Place>>;

// YAML 1.1 lets underscores group digits.
std::string Digits(const std::string& text) {
  return text.starts_with('_') ? text : absl::StrReplaceAll(text, {{"_", ""}});
}

std::optional<double> AsNumber(const std::string& text) {
  double number = 0;
  if (absl::SimpleAtod(Digits(text), &number) && std::isfinite(number)) return number;
  return std::nullopt;
}

template <typename Integer>
absl::StatusOr<Integer> AsInteger(const Place& place) {
  const std::string& text = place.node.Scalar();
  Integer integer = 0;
  if (absl::SimpleAtoi(Digits(text), &integer)) return integer;
  // 1e3 and 20.0 are whole too.
  const std::optional<double> number = AsNumber(text);
  if (!number || *number != std::floor(*number))
    return place.Error(" is ", place.Found(), "; it must be a whole number");
  if (std::abs(*number) < 0x1p53 &&
      absl::SimpleAtoi(absl::StrCat(static_cast<int64_t>(*number)), &integer)) {
    return integer;
  }
  return place.Error(" is ", place.Found(), "; it must be at least ",
                     std::numeric_limits<Integer>::min(), " and at most ",
                     std::numeric_limits<Integer>::max());
}

absl::StatusOr<int> AsEnum(const Place& place, const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string> names;
  for (int i = 1; i < type.value_count(); ++i) {
    names.push_back(absl::AsciiStrToLower(type.value(i)->name()));
    if (absl::EqualsIgnoreCase(names.back(), place.node.Scalar())) return type.value(i)->number();
  }
  return place.Error(" is ", place.Found(), "; this release has ", absl::StrJoin(names, ", "));
}

absl::Status ReadScalar(const Place& place, const FieldDescriptor* field, Message& message) {
  if (place.node.IsNull()) return place.Error(" has no value; give one or remove the key");
  if (!place.node.IsScalar()) return place.Error(" must be a single value, but is ", place.Found());
  const std::string& text = place.node.Scalar();
  using Reflection = google::protobuf::Reflection;
  const auto store = [&](auto set, auto add, const auto& value) -> absl::Status {
    if (!value.ok()) return value.status();
    const Reflection& reflection = *message.GetReflection();
    field->is_repeated() ? (reflection.*add)(&message, field, *value)
                         : (reflection.*set)(&message, field, *value);
    return absl::OkStatus();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return store(&Reflection::SetInt32, &Reflection::AddInt32, AsInteger<int32_t>(place));
    case FieldDescriptor::CPPTYPE_INT64:
      return store(&Reflection::SetInt64, &Reflection::AddInt64, AsInteger<int64_t>(place));
    case FieldDescriptor::CPPTYPE_UINT64:
      return store(&Reflection::SetUInt64, &Reflection::AddUInt64, AsInteger<uint64_t>(place));
    case FieldDescriptor::CPPTYPE_ENUM:
      return store(&Reflection::SetEnumValue, &Reflection::AddEnumValue,
                   AsEnum(place, *field->enum_type()));
    case FieldDescriptor::CPPTYPE_DOUBLE: {
      const std::optional<double> number = AsNumber(text);
      if (!number) {
        return place.Error(" is ", place.Found(), "; it must be a number such as 0.1 or 1e-4");
      }
      return store(&Reflection::SetDouble, &Reflection::AddDouble, absl::StatusOr<double>(*number));
    }
    case FieldDescriptor::CPPTYPE_BOOL: {
      bool flag = false;
      if (!YAML::convert<bool>::decode(place.node, flag)) {
        return place.Error(" is ", place.Found(), "; it must be true or false");
      }
      return store(&Reflection::SetBool, &Reflection::AddBool, absl::StatusOr<bool>(flag));
    }
    case FieldDescriptor::CPPTYPE_STRING:
      field->is_repeated() ? message.GetReflection()->AddString(&message, field, text)
                           : message.GetReflection()->SetString(&message, field, text);
      return absl::OkStatus();
    default:
      return absl::InternalError(absl::StrCat(field->full_name(), " has a type with no reader"));
  }
}

absl::Status ReadDuration(const Place& place, google::protobuf::Duration& message) {
  const std::string& text = place.node.Scalar();
  absl::Duration duration = absl::InfiniteDuration();
  if (const std::optional<double> seconds = AsNumber(text)) {
    duration = absl::Seconds(*seconds);
  } else if (!absl::ParseDuration(absl::StrReplaceAll(text, {{" ", ""}}), &duration)) {
    duration = absl::InfiniteDuration();
  }
  if (absl::AbsDuration(duration) > absl::Hours(1'000'000))
    return place.Error(" is ", place.Found(),
                       "; give seconds, or a time such as 90s, 10m or 1h30m");
  message = ToProto(duration);
  return absl::OkStatus();
}

bool HasKinds(const google::protobuf::Descriptor& type) {
  return type.FindOneofByName("kind") != nullptr;
}

// Reads on after an error, so that one refusal lists them all. A method returns the error of its
// own node, and collects those of the node's parts.
class Reader {
 public:
  Reader(std::span<const std::string_view> planned, const Message& root)
      : planned_(planned), advisor_(*root.GetDescriptor()) {}

  // Returns the collected errors together with `own`, which is that of the outermost node.
  absl::Status Result(const absl::Status& own) {
    errors_.Check(own);
    return past_limit_.ok() ? errors_.status(kMostErrorBytes) : past_limit_;
  }

  absl::Status ReadMessage(const Place& place, Message& message) {
    if (auto* duration = DynamicCastMessage<google::protobuf::Duration>(&message))
      return ReadDuration(place, *duration);
    // Where one of several kinds is chosen, `relu` is short for `{relu: {}}`.
    Entries entries = {{place.node.Scalar(), place.Child(YAML::Node(YAML::NodeType::Null),
                                                         place.node.Scalar(), place.node.Mark())}};
    if (!place.node.IsScalar() || !HasKinds(*message.GetDescriptor())) {
      ASSIGN_OR_RETURN(entries, EntriesOf(place));
    }
    for (const auto& [key, child] : entries) errors_.Check(ReadEntry(child, key, message));
    return absl::OkStatus();
  }

  absl::Status Set(const Place& place, std::span<const std::string> steps, Message& message) {
    const std::string& key = steps[0];
    const auto rest = steps.subspan(1);
    const Place child = place.Child(place.node, key, {});
    if (auto* settings = DynamicCastMessage<Struct>(&message)) {
      Value& value = (*settings->mutable_fields())[key];
      if (!rest.empty()) return Set(child, rest, *value.mutable_struct_value());
      value.Clear();
      return ReadValue(child, value);
    }
    ASSIGN_OR_RETURN(const FieldDescriptor* field, FindField(child, key, message));
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    if (rest.empty()) {
      ClearToReplace(field, message);
      return place.node.IsNull() ? absl::OkStatus() : ReadField(child, field, message);
    }
    if (field->is_map()) return ReadMapEntry(child, absl::StrJoin(rest, "."), field, message);
    if (field->message_type() == nullptr) return child.Error(" has no parts; set it whole");
    if (!field->is_repeated()) return Set(child, rest, *reflection.MutableMessage(&message, field));
    const int size = reflection.FieldSize(message, field);
    int index = 0;
    if (!absl::SimpleAtoi(rest[0], &index) || index < 0 || index >= size) {
      return child.Error(" has ", size, " entries; follow it with an index from 0");
    }
    Message& item = *reflection.MutableRepeatedMessage(&message, field, index);
    const Place at = child.Child(place.node, absl::StrCat("[", index, "]"), {});
    if (rest.size() > 1) return Set(at, rest.subspan(1), item);
    item.Clear();
    return ReadMessage(at, item);
  }

 private:
  absl::Status ReadEntry(const Place& place, const std::string& key, Message& message) {
    RETURN_IF_ERROR(past_limit_);
    if (auto* settings = DynamicCastMessage<Struct>(&message))
      return ReadValue(place, (*settings->mutable_fields())[key]);
    ASSIGN_OR_RETURN(const FieldDescriptor* field, FindField(place, key, message));
    if (const auto* group = field->real_containing_oneof()) {
      if (const auto* rival = message.GetReflection()->GetOneofFieldDescriptor(message, group))
        return place.Error(" cannot be given with ", rival->name(), "; keep one");
    }
    return ReadField(place, field, message);
  }

  // Once the file has passed a limit, every later call fails too, which ends the reading.
  absl::Status Count(const Place& place) {
    RETURN_IF_ERROR(past_limit_);
    if (place.depth > kMaxDepth) {
      past_limit_ = place.Error(" is nested more than ", kMaxDepth, " deep");
    } else if (++values_ > kMaxValues) {
      past_limit_ = place.Error(" is past the limit of ", kMaxValues, " values");
    }
    return past_limit_;
  }

  // A mapping's entries, with those that `<<` merges in. An empty value is an empty mapping.
  absl::StatusOr<Entries> EntriesOf(const Place& place) {
    RETURN_IF_ERROR(Count(place));
    if (place.node.IsNull()) return Entries();
    if (!place.node.IsMap())
      return place.Error(" must be a mapping, such as {key: value}, but is ", place.Found());
    Entries entries;
    std::vector<YAML::Node> merged;
    std::set<std::string> keys;
    for (const auto& entry : place.node) {
      const std::string& key = entry.first.Scalar();
      const Place child = place.Child(entry.second, key, entry.first.Mark());
      RETURN_IF_ERROR(Count(child));
      if (!entry.first.IsScalar()) {
        errors_.Check(child.Error(" has a key that is not a plain name"));
      } else if (!keys.insert(key).second) {
        errors_.Check(child.Error(" is given twice; keep one"));
      } else if (key != "<<") {
        entries.emplace_back(key, child);
      } else if (entry.second.IsSequence()) {
        for (const YAML::Node& source : entry.second) merged.push_back(source);
      } else {
        merged.push_back(entry.second);
      }
    }
    for (const YAML::Node& source : merged) {
      ASSIGN_OR_RETURN(const Entries more,
                       EntriesOf({source, place.path, place.line, place.depth + 1}));
      for (const auto& entry : more) {
        if (keys.insert(entry.first).second) entries.push_back(entry);
      }
    }
    return entries;
  }

  absl::StatusOr<std::vector<Place>> ItemsOf(const Place& place) {
    if (!place.node.IsSequence())
      return place.Error(" must be a list, such as [a, b], but is ", place.Found());
    std::vector<Place> items;
    for (const YAML::Node& item : place.node) {
      items.push_back(place.Child(item, absl::StrCat("[", items.size(), "]"), item.Mark()));
      RETURN_IF_ERROR(Count(items.back()));
    }
    return items;
  }

  absl::StatusOr<const FieldDescriptor*> FindField(const Place& place, const std::string& key,
                                                   const Message& message) {
    const google::protobuf::Descriptor& type = *message.GetDescriptor();
    if (const FieldDescriptor* field = type.FindFieldByName(key)) return field;
    if (std::ranges::count(planned_, absl::StrCat(type.name(), ".", key)) > 0) {
      return place.Error(" is not available in this release; remove it");
    }
    if (absl::StrContains(key, ':')) return place.Error(" needs a space after the colon");
    const std::string advice = advisor_.Advise(key, type);
    return place.Error(" is an unknown key", advice.empty() ? "" : "; ", advice);
  }

  absl::Status ReadField(const Place& place, const FieldDescriptor* field, Message& message) {
    if (field->is_map()) {
      ASSIGN_OR_RETURN(const Entries entries, EntriesOf(place));
      for (const auto& [key, child] : entries) {
        errors_.Check(ReadMapEntry(child, key, field, message));
      }
      return absl::OkStatus();
    }
    std::vector<Place> items = {place};
    if (field->is_repeated()) {
      ASSIGN_OR_RETURN(items, ItemsOf(place));
    }
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    for (const Place& item : items) {
      if (field->message_type() == nullptr) {
        errors_.Check(ReadScalar(item, FieldForText(field, item.node.Scalar()), message));
      } else {
        errors_.Check(ReadMessage(item, field->is_repeated()
                                            ? *reflection.AddMessage(&message, field)
                                            : *reflection.MutableMessage(&message, field)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadMapEntry(const Place& place, const std::string& key,
                            const FieldDescriptor* field, Message& message) {
    Message& entry = *message.GetReflection()->AddMessage(&message, field);
    entry.GetReflection()->SetString(&entry, field->message_type()->map_key(), key);
    const FieldDescriptor* inner = field->message_type()->map_value();
    if (inner->message_type() == nullptr) return ReadScalar(place, inner, entry);
    // The only map of messages is a sweep, whose values PlanJob checks against their fields.
    if (!place.node.IsSequence()) {
      return place.Error(" must be a list of values under a dotted path, as in ",
                         "{optimizer.adamw.lr: [1e-4, 3e-4]}, but is ", place.Found());
    }
    Value list;
    RETURN_IF_ERROR(ReadValue(place, list));
    entry.GetReflection()->MutableMessage(&entry, inner)->CopyFrom(list.list_value());
    return absl::OkStatus();
  }

  absl::Status ReadValue(const Place& place, Value& value) {
    if (place.node.IsMap()) return ReadMessage(place, *value.mutable_struct_value());
    if (place.node.IsSequence()) {
      ASSIGN_OR_RETURN(const std::vector<Place> items, ItemsOf(place));
      google::protobuf::ListValue& list = *value.mutable_list_value();
      for (const Place& item : items) errors_.Check(ReadValue(item, *list.add_values()));
      return absl::OkStatus();
    }
    const bool quoted = place.node.Tag() == "!";
    const std::optional<double> number = AsNumber(place.node.Scalar());
    bool flag = false;
    if (place.node.IsNull()) {
      value.set_null_value(google::protobuf::NULL_VALUE);
    } else if (!quoted && number) {
      value.set_number_value(*number);
    } else if (!quoted && YAML::convert<bool>::decode(place.node, flag)) {
      value.set_bool_value(flag);
    } else {
      value.set_string_value(place.node.Scalar());
    }
    return absl::OkStatus();
  }

  std::span<const std::string_view> planned_;
  KeyAdvisor advisor_;
  Errors errors_;
  absl::Status past_limit_;
  int values_ = 0;
};

// JSON escapes a character beyond U+FFFF as two UTF-16 surrogates, which YAML lacks. This puts the
// character itself in their place. `json` must be valid, so that each backslash starts an escape.
std::string WithoutSurrogates(std::string_view json) {
  constexpr size_t kPairBytes = 12;
  std::string text;
  for (size_t size = 0; !json.empty(); json.remove_prefix(size)) {
    const bool is_pair =
        json.starts_with("\\u") && absl::ascii_tolower(json[2]) == 'd' && json[3] >= '8';
    size = is_pair ? kPairBytes : json[0] == '\\' ? 2 : 1;
    const std::string_view piece = json.substr(0, size);
    text += is_pair ? Json::parse(absl::StrCat("\"", piece, "\"")).get<std::string>()
                    : std::string(piece);
  }
  return text;
}

absl::StatusOr<YAML::Node> LoadDocument(const std::string& file) {
  // YAML counts a lone CR as a line break, and yaml-cpp does not.
  const std::string text = absl::StrReplaceAll(file, {{"\r\n", "\n"}, {"\r", "\n"}});
  const size_t valid = utf8_range::SpanStructurallyValid(text);
  if (const size_t end = std::min(valid, text.find('\0')); end < text.size()) {
    return BadInput("line ", 1 + std::count(text.data(), text.data() + end, '\n'),
                    ": this is not UTF-8 text; save the file as UTF-8");
  }
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document :
         YAML::LoadAll(Json::accept(text) ? WithoutSurrogates(text) : text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.size() > 1) {
      return BadInput("line ", documents[1].Mark().line + 1,
                      ": a second YAML document starts; keep one to a file");
    }
    return documents.empty() ? YAML::Node(YAML::NodeType::Null) : documents[0];
  } catch (const YAML::Exception& error) {
    const bool has_surrogate = error.msg.starts_with(YAML::ErrorMsg::INVALID_UNICODE);
    // JSON may have surrogates, so a file that is meant as JSON has another fault.
    if (has_surrogate && text.starts_with('{')) RETURN_IF_ERROR(ParseJsonObject(text).status());
    return BadInput(
        "line ", error.mark.line + 1, ": not valid YAML: ", error.msg,
        absl::StrContains(text, '\t') ? " (indent with spaces, not tabs)" : "",
        absl::StrContains(text, "\u00a0") ? " (replace no-break spaces with plain ones)" : "",
        text.starts_with("```") ? " (remove the lines of backticks)" : "",
        has_surrogate ? " (write the character itself, or in the form \\U0001F600)" : "");
  }
}

}  // namespace

absl::Status ParseYaml(const std::string& text, std::span<const std::string_view> planned,
                       Message& message) {
  ASSIGN_OR_RETURN(const YAML::Node root, LoadDocument(text));
  if (root.IsNull()) return BadInput("the file is empty");
  Reader reader(planned, message);
  return reader.Result(reader.ReadMessage({.node = root, .path = "", .line = 1}, message));
}

absl::Status SetField(std::string_view path, const std::string& value,
                      std::span<const std::string_view> planned, Message& message) {
  ASSIGN_OR_RETURN(const YAML::Node node, LoadDocument(value));
  const std::vector<std::string> steps = absl::StrSplit(path, '.');
  if (steps.size() > kMaxDepth) return BadInput("the path has more than ", kMaxDepth, " parts");
  Reader reader(planned, message);
  return reader.Result(reader.Set({.node = node, .path = ""}, steps, message));
}

}  // namespace lockstep
