#include "common/spec/sweep.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/errors.h"
#include "common/spec/field_setter.h"
#include "common/status.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

using google::protobuf::ListValue;
using google::protobuf::Value;
using SweptValues = std::map<std::string, ListValue>;

std::string PlainPart(std::string_view text) {
  std::string plain(text);
  const auto is_odd = [](char sign) {
    return !absl::ascii_isalnum(sign) && std::string_view("._+-").find(sign) == std::string::npos;
  };
  std::ranges::replace_if(plain, is_odd, '_');
  return plain;
}

// A value as a part of a name. Of a path, only the last part is kept.
std::string ValueLabel(const Value& value) {
  std::set<std::string> entries;
  std::vector<std::string> items;
  switch (value.kind_case()) {
    case Value::kNumberValue: {
      const double number = value.number_value();
      const bool is_whole = number == std::floor(number) && std::abs(number) < 0x1p53;
      if (is_whole) return absl::StrCat(static_cast<int64_t>(number));
      return std::abs(number) < 1e-4 ? std::format("{}", number) : std::format("{:g}", number);
    }
    case Value::kBoolValue:
      return value.bool_value() ? "true" : "false";
    case Value::kStringValue: {
      const std::vector<std::string> parts =
          absl::StrSplit(value.string_value(), '/', absl::SkipEmpty());
      return parts.empty() ? "" : PlainPart(parts.back());
    }
    case Value::kListValue:
      for (const Value& item : value.list_value().values()) items.push_back(ValueLabel(item));
      return absl::StrJoin(items, "+");
    case Value::kStructValue:
      for (const auto& [key, item] : value.struct_value().fields())
        entries.insert(PlainPart(key) + "-" + ValueLabel(item));
      return entries.empty() ? "default" : absl::StrJoin(entries, "+");
    default:
      return "none";
  }
}

// Values whose labels would be long or alike are numbered from 1 instead. Some file systems take no
// account of case.
std::vector<std::string> ValueLabels(const ListValue& list) {
  constexpr size_t kMostBytes = 40;
  std::vector<std::string> labels;
  std::set<std::string> usable;
  for (const Value& value : list.values()) {
    const std::string& label = labels.emplace_back(ValueLabel(value));
    if (!label.empty() && label.size() <= kMostBytes) usable.insert(absl::AsciiStrToLower(label));
  }
  if (usable.size() == labels.size()) return labels;
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = absl::StrCat("no", i + 1);
  return labels;
}

// The shortest end of `path` that no other path of the sweep has.
std::string PathLabel(const std::string& path, const SweptValues& sweep) {
  for (size_t dot = path.rfind('.'); dot != std::string::npos && dot > 0;
       dot = path.rfind('.', dot - 1)) {
    const std::string end = path.substr(dot);
    const auto ends_alike = [&](const auto& other) { return ("." + other.first).ends_with(end); };
    if (absl::ascii_isalpha(end[1]) && std::ranges::count_if(sweep, ends_alike) == 1)
      return PlainPart(end.substr(1));
  }
  return PlainPart(path);
}

absl::Status CheckSweptPath(const std::string& path, const ListValue& list,
                            const v1::JobSpec& job) {
  constexpr auto kOfTheJob = std::to_array<std::string_view>(
      {"name", "labels", "priority", "compare", "sweep", "recorded"});
  if (std::ranges::count(kOfTheJob, path.substr(0, path.find('.'))) > 0)
    return BadInput(path, " belongs to the whole job, and cannot differ between its runs");
  const auto& values = list.values();
  if (values.empty()) return BadInput(path, " has no values; give a list such as [1, 2]");
  for (int i = 0; i < values.size(); ++i) {
    v1::JobSpec run = job;
    RETURN_IF_ERROR(SetToValue(path, values[i], run));
    for (int earlier = 0; earlier < i; ++earlier) {
      if (google::protobuf::util::MessageDifferencer::Equals(values[earlier], values[i]))
        return BadInput(path, ": values ", earlier + 1, " and ", i + 1, " are equal; remove one");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSweep(const SweptValues& sweep, const v1::JobSpec& job) {
  if (job.has_compare())
    return BadInput("sweep and compare exclude each other, as a sweep has no verdict; keep one");
  if (sweep.size() > kMaxSweepRuns)
    return BadInput("sweep has more than ", kMaxSweepRuns, " paths");
  double runs = 1;
  for (const auto& [path, list] : sweep) runs *= std::max(1, list.values_size());
  if (runs > kMaxSweepRuns) {
    return BadInput("sweep has ", runs, " combinations, and a job has at most ", kMaxSweepRuns,
                    " runs; give fewer values, or divide them among several jobs");
  }
  if (sweep.contains("steps") && sweep.contains("epochs"))
    return BadInput("sweep has both steps and epochs; keep one");
  Errors errors;
  for (const auto& [path, list] : sweep) {
    errors.Check(Within("sweep", CheckSweptPath(path, list, job)));
    const auto inner = sweep.lower_bound(path + ".");
    if (inner != sweep.end() && inner->first.starts_with(path + "."))
      errors.Add("sweep has both ", path, " and ", inner->first, ", which is part of it; keep one");
  }
  return errors.status();
}

}  // namespace

absl::StatusOr<std::vector<v1::JobSpec>> ExpandSweep(const v1::JobSpec& job) {
  constexpr size_t kMostNameBytes = 200;
  const SweptValues sweep(job.sweep().begin(), job.sweep().end());
  std::vector<v1::JobSpec> runs = {job};
  runs[0].clear_sweep();
  runs[0].clear_name();
  RETURN_IF_ERROR(CheckSweep(sweep, runs[0]));
  for (const auto& [path, list] : sweep) {
    const std::vector<std::string> labels = ValueLabels(list);
    std::vector<v1::JobSpec> more;
    for (const v1::JobSpec& base : runs) {
      for (int i = 0; i < list.values_size(); ++i) {
        v1::JobSpec& run = more.emplace_back(base);
        RETURN_IF_ERROR(Within("sweep", SetToValue(path, list.values(i), run)));
        *(*run.mutable_sweep())[path].add_values() = list.values(i);
        absl::StrAppend(run.mutable_name(), base.has_name() ? "," : "", PathLabel(path, sweep), "=",
                        labels[i]);
      }
    }
    runs = std::move(more);
  }
  if (std::ranges::any_of(runs,
                          [](const auto& run) { return run.name().size() > kMostNameBytes; })) {
    for (size_t i = 0; i < runs.size(); ++i) runs[i].set_name(absl::StrCat("run-", i + 1));
  }
  return runs;
}

}  // namespace lockstep
